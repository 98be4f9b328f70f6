//! What a check has found, and how that is shown.

use std::error::Error;
use std::io::{self, Write};

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// A node runs, though not as it should in production.
    Warn,
    /// A node would not start, or not work.
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    /// What was checked: `host`, or a config's path.
    subject: String,
    check: &'static str,
    pub verdict: Verdict,
    found: String,
    #[serde(rename = "mend")]
    remedy: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, found: impl Into<String>) -> Self {
        let found = found.into();
        Self { subject: String::new(), check, verdict: Verdict::Ok, found, remedy: None }
    }

    pub fn warn(check: &'static str, found: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warn, remedy: Some(remedy.into()), ..Self::ok(check, found) }
    }

    pub fn fail(check: &'static str, found: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fail, ..Self::warn(check, found, remedy) }
    }

    pub fn error(check: &'static str, error: &(dyn Error + 'static), remedy: &str) -> Self {
        Self::fail(check, forkyard_rpc::chain(error), remedy)
    }

    /// The finding for an attempt that passes if it returned `Ok`.
    pub fn of<T, E: Error + 'static>(
        check: &'static str,
        attempt: &Result<T, E>,
        found: impl Into<String>,
        remedy: &str,
    ) -> Self {
        match attempt {
            Ok(_) => Self::ok(check, found),
            Err(error) => Self::error(check, error, remedy),
        }
    }

    fn text(&self) -> String {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        let remedy = self.remedy.iter().map(|remedy| format!("To mend: {remedy}"));
        let lines = Vec::from_iter(self.found.lines().map(str::to_owned).chain(remedy));
        // Control characters are removed, because a line may quote a store or a peer.
        let lines = lines.iter().map(|line| line.replace(char::is_control, " "));
        let text = Vec::from_iter(lines).join(&format!("\n{:21}", ""));
        format!("  {verdict:4}  {:11}  {text}", self.check)
    }
}

/// Collects findings. In text mode each is printed at once, since the next may take a while.
pub struct Report {
    as_json: bool,
    subject: String,
    findings: Vec<Finding>,
}

impl Report {
    pub fn new(as_json: bool) -> Self {
        Self { as_json, subject: String::new(), findings: Vec::new() }
    }

    pub fn about(&mut self, subject: &str) {
        self.subject = subject.to_owned();
        self.show(subject);
    }

    pub fn add(&mut self, finding: Finding) {
        self.show(&finding.text());
        self.findings.push(Finding { subject: self.subject.clone(), ..finding });
    }

    pub fn extend(&mut self, findings: impl IntoIterator<Item = Finding>) {
        findings.into_iter().for_each(|finding| self.add(finding));
    }

    fn show(&self, text: &str) {
        if !self.as_json {
            _ = writeln!(io::stdout(), "{text}");
        }
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }

    pub fn has_failures(&self) -> bool {
        self.count(Verdict::Fail) > 0
    }

    pub fn conclusion(&self) -> String {
        if self.as_json {
            return serde_json::json!(self.findings).to_string();
        }
        let [ok, warn, fail] = [Verdict::Ok, Verdict::Warn, Verdict::Fail].map(|it| self.count(it));
        format!("{ok} ok, {warn} to look at, {fail} failed")
    }
}
