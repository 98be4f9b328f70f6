//! `forkyard-linearizable HISTORY` reads one operation a line, in JSON, and prints each subject
//! whose operations no order explains. The search is Porcupine's; the model is in `model.rs`.

mod model;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use model::{Catalog, Step};
use porcupine_rs::{CheckResult, Operation, check_operations_timeout};
use serde::Deserialize;

/// The limit on one subject's search. A search that is cut short fails, since it has shown nothing.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Line {
    /// A sandbox, a snapshot's name or an idempotency key. Each is checked by itself.
    subject: String,
    called: i64,
    /// When the operation returned. It is absent if the outcome is unknown, and the operation may
    /// then take effect at any later time, or never.
    returned: Option<i64>,
    #[serde(flatten)]
    step: Step,
}

fn failures(history: &str) -> Result<Vec<String>> {
    let mut subjects = BTreeMap::<_, Vec<Operation<Catalog>>>::new();
    for text in history.lines() {
        let line: Line = serde_json::from_str(text).with_context(|| format!("bad line {text}"))?;
        subjects.entry(line.subject).or_default().push(Operation {
            client_id: None,
            call_time: line.called,
            return_time: line.returned.unwrap_or(i64::MAX),
            op: (line.step, line.returned.is_some()),
            metadata: None,
        });
    }
    let check = |(subject, operations): (String, Vec<_>)| {
        let verdict = match check_operations_timeout(&operations, SEARCH_TIMEOUT) {
            CheckResult::Ok => return None,
            CheckResult::Illegal => "is not linearizable",
            CheckResult::Unknown => "took too long to check",
        };
        Some(format!("the history of {subject} {verdict}"))
    };
    Ok(subjects.into_iter().filter_map(check).collect())
}

fn main() -> Result<ExitCode> {
    let file = env::args().nth(1).context("usage: forkyard-linearizable HISTORY")?;
    let history = fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
    let failures = failures(&history)?;
    failures.iter().for_each(|failure| println!("{failure}"));
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[cfg(test)]
mod tests;
