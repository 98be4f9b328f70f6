//! What became of the requests, by kind.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use serde::Serialize;

use super::mix::{Kind, Mix};
use crate::terminal::printable;
use crate::terminal::table::{NOTHING, table};

const LONGEST_MICROS: u64 = 3600 * 1_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

pub struct Tally {
    kinds: BTreeMap<Kind, Counts>,
    began: Instant,
    lasted: Duration,
}

struct Counts {
    /// The latencies of the requests that succeeded, in microseconds.
    latencies: Histogram<u64>,
    failed: u64,
    dropped: u64,
    first_error: Option<String>,
}

#[derive(Serialize)]
pub struct Report {
    seconds: f64,
    #[serde(flatten)]
    kinds: BTreeMap<Kind, Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    succeeded: u64,
    failed: u64,
    dropped: u64,
    per_second: f64,
    /// The latencies are null if no request succeeded.
    latency_ms: Option<BTreeMap<&'static str, f64>>,
    first_error: Option<String>,
}

const QUANTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];

impl Tally {
    pub fn new(mix: &Mix) -> Result<Self> {
        let mut kinds = BTreeMap::new();
        for &kind in &mix.kinds {
            let latencies = Histogram::new_with_max(LONGEST_MICROS, SIGNIFICANT_DIGITS)?;
            kinds.insert(kind, Counts { latencies, failed: 0, dropped: 0, first_error: None });
        }
        Ok(Self { kinds, began: Instant::now(), lasted: Duration::ZERO })
    }

    pub fn start(&mut self) {
        self.began = Instant::now();
    }

    pub fn stop(&mut self) {
        self.lasted = self.began.elapsed();
    }

    pub fn record(&mut self, kind: Kind, took: Duration, outcome: Result<()>) {
        let Some(counts) = self.kinds.get_mut(&kind) else { return };
        match outcome {
            Ok(()) => counts.latencies.saturating_record(took.as_micros() as u64),
            Err(error) => {
                counts.failed += 1;
                counts.first_error.get_or_insert_with(|| format!("{error:#}"));
            }
        }
    }

    pub fn drop_one(&mut self, kind: Kind) {
        self.kinds.entry(kind).and_modify(|counts| counts.dropped += 1);
    }

    pub fn report(&self) -> Report {
        let seconds = self.lasted.as_secs_f64();
        let row = |Counts { latencies, failed, dropped, first_error }: &Counts| {
            let millis = |(name, at)| (name, latencies.value_at_quantile(at) as f64 / 1000.0);
            Row {
                succeeded: latencies.len(),
                failed: *failed,
                dropped: *dropped,
                per_second: latencies.len() as f64 / seconds,
                latency_ms: (!latencies.is_empty()).then(|| QUANTILES.map(millis).into()),
                first_error: first_error.clone(),
            }
        };
        Report { seconds, kinds: self.kinds.iter().map(|(kind, it)| (*kind, row(it))).collect() }
    }

    /// Writes one interval for each kind, tagged with the kind's name.
    pub fn write_log(&self, mut file: File) -> Result<()> {
        let mut write = || {
            let began = SystemTime::now() - self.began.elapsed();
            let mut serializer = V2DeflateSerializer::new();
            let mut log = (IntervalLogWriterBuilder::new().with_start_time(began))
                .with_base_time(began)
                .begin_log_with(&mut file, &mut serializer)?;
            for (kind, Counts { latencies, .. }) in &self.kinds {
                log.write_histogram(latencies, Duration::ZERO, self.lasted, Tag::new(kind.name()))?;
            }
            anyhow::Ok(())
        };
        write().context("cannot write the histograms")
    }
}

impl Report {
    pub fn is_clean(&self) -> bool {
        self.kinds.values().all(|row| row.failed + row.dropped == 0)
    }

    pub fn table(&self) -> String {
        let headings =
            ["KIND", "OK", "FAILED", "DROPPED", "A SECOND", "P50 MS", "P90", "P99", "P99.9", "MAX"];
        let rows = self.kinds.iter().map(|(kind, row)| {
            let [ok, failed, dropped] =
                [row.succeeded, row.failed, row.dropped].map(|n| n.to_string());
            let [p50, p90, p99, p999, max] = QUANTILES.map(|(name, _)| {
                row.latency_ms.as_ref().map_or(NOTHING.into(), |ms| format!("{:.1}", ms[name]))
            });
            let rate = format!("{:.2}", row.per_second);
            [kind.name().into(), ok, failed, dropped, rate, p50, p90, p99, p999, max]
        });
        let errors = self.kinds.iter().filter_map(|(kind, row)| {
            Some(format!(
                "The first {} to fail: {}\n",
                kind.name(),
                printable(row.first_error.as_ref()?)
            ))
        });
        table(headings, rows) + &errors.collect::<String>()
    }
}
