//! `bench`: an open-loop load generator.
//!
//! Requests arrive on a schedule that no answer can delay, and each is timed from when it was due.
//! So a region that falls behind shows in the latencies, and does not just lower the rate.

mod load;
mod mix;
mod tally;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{Placement, SandboxId, SnapshotName};
use load::Load;
use mix::{Kind, Mix};
use tally::Tally;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::options::{Shared, duration};
use crate::terminal::Progress;
use crate::{FAILED, signals};

const RATES: std::ops::RangeInclusive<f64> = 0.001..=100_000.0;
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long an interrupted run waits for the requests that it has sent.
const LAST_ANSWERS: Duration = Duration::from_secs(5);

/// Each request yields its kind, its latency, the sandboxes that it made, and its outcome.
type Requests = JoinSet<(Kind, Duration, Vec<SandboxId>, Result<()>)>;

#[derive(clap::Args)]
pub struct Bench {
    /// Requests a second, on average; they arrive at random moments
    #[arg(short, long, default_value = "1", value_parser = rate)]
    rate: f64,
    /// For how long they arrive: seconds, or a time such as 10m
    #[arg(short, long, value_name = "TIME", default_value = "30s", value_parser = length)]
    duration: Duration,
    /// The weight of each kind of request
    #[arg(long, value_name = "KIND=WEIGHT,...", default_value = "create=1,fork=1,exec=2")]
    mix: Mix,
    /// A template, or a snapshot's name or id [default: base]
    #[arg(long, value_name = "NAME")]
    from: Option<SnapshotName>,
    /// How many sandboxes stand by, to be forked and to run the commands
    #[arg(long, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=10_000))]
    parents: u16,
    /// How many children each fork makes
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=MAX_FORK_WIDTH as i64))]
    width: u16,
    /// Where forks' children run: same-host, other-host or spread
    #[arg(long, value_name = "WHERE")]
    placement: Option<Placement>,
    /// A request that finds this many unfinished is not sent, and is counted as dropped
    #[arg(long, value_name = "N", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    max_in_flight: u32,
    /// Also write the latencies, in microseconds, as an HdrHistogram interval log
    #[arg(long, value_name = "FILE")]
    histograms: Option<PathBuf>,
    #[command(flatten)]
    shared: Shared,
    /// What `exec` runs [default: true]
    #[arg(last = true)]
    command: Vec<String>,
}

fn rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().trim_end_matches("/s").parse().ok().filter(|rate| RATES.contains(rate));
    rate.ok_or_else(|| format!("expected {} to {} requests a second", RATES.start(), RATES.end()))
}

fn length(text: &str) -> Result<Duration, String> {
    let length = duration(text)?;
    (length <= MAX_DURATION).then_some(length).ok_or_else(|| "expected at most 7 days".into())
}

impl Bench {
    pub async fn run(self) -> Result<ExitCode> {
        let load = Arc::new(Load::new(&self)?);
        // The file is made before the run, so that a wrong path does not waste the run.
        let create = |path: &PathBuf| {
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        let histograms = self.histograms.as_ref().map(create).transpose()?;
        let mut tally = Tally::new(&self.mix)?;
        let mut requests = JoinSet::new();
        let outcome = tokio::select! {
            biased;
            signal = signals::interruption_or_hangup()? => Ok(Some(signal)),
            offered = self.offer(&load, &mut tally, &mut requests) => offered.map(|()| None),
        };
        tally.stop();
        let clean_up = async {
            // A sandbox that is asked for, and not yet placed, is in no list.
            _ = timeout(LAST_ANSWERS, async { while requests.join_next().await.is_some() {} })
                .await;
            load.clean_up().await
        };
        let cleared = tokio::select! {
            biased;
            _ = signals::interruption_or_hangup()? => Err(anyhow!("interrupted")),
            cleared = Progress::during("Clearing up", clean_up) => cleared,
        };
        let signal = outcome?;
        let report = tally.report();
        self.shared.report(&report, || report.table())?;
        histograms.map(|file| tally.write_log(file)).transpose()?;
        cleared.with_context(|| load.leftovers())?;
        Ok(signal.map_or(if report.is_clean() { 0 } else { FAILED }.into(), signals::exit_code))
    }

    async fn offer(
        &self,
        load: &Arc<Load>,
        tally: &mut Tally,
        requests: &mut Requests,
    ) -> Result<()> {
        let count = if self.mix.needs_parents() { self.parents } else { 0 };
        let parents = Progress::during("Starting parents", load.parents(count, self.duration));
        let parents: Arc<[_]> = parents.await?.into();
        tally.start();
        // The gaps between requests are those of a Poisson process.
        let gap = || Duration::from_secs_f64(-(1.0 - rand::random::<f64>()).ln() / self.rate);
        let end = Instant::now() + self.duration;
        let mut due = Instant::now() + gap();
        let mut cleanups = JoinSet::new();
        let progress =
            Progress::of_items("Requests", (self.rate * self.duration.as_secs_f64()) as usize);
        loop {
            tokio::select! {
                biased;
                Some(answered) = requests.join_next() => {
                    let (kind, took, made, outcome) = answered?;
                    tally.record(kind, took, outcome);
                    progress.counter()(1);
                    cleanups.spawn(load.clone().kill(made));
                }
                Some(_) = cleanups.join_next() => {}
                () = sleep_until(due.min(end)), if Instant::now() < end || due < end => {
                    if due >= end {
                        continue;
                    }
                    let kind = self.mix.pick();
                    let load = load.clone();
                    let parents = parents.clone();
                    if requests.len() + cleanups.len() >= self.max_in_flight as usize {
                        tally.drop_one(kind);
                    } else {
                        requests.spawn(async move {
                            let mut made = Vec::new();
                            let outcome = load.request(kind, &parents, &mut made).await;
                            (kind, due.elapsed(), made, outcome)
                        });
                    }
                    due += gap();
                }
                else => return Ok(()),
            }
        }
    }
}
