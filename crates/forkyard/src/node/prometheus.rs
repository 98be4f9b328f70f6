//! A process's metrics, in Prometheus's text format.

use std::collections::BTreeMap;
use std::time::Duration;

use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

/// The buckets for durations, which range from a page fault to a template's build.
const SECONDS: [f64; 22] = [
    0.000_025, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
    0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0,
];

/// Extra buckets for page faults, most of which take less than the first of `SECONDS`.
const FAULT_SECONDS: [f64; 2] = [0.000_005, 0.000_01];

/// Samples pile up until they are folded into buckets, whether or not anyone scrapes.
const UPKEEP_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Recorder(PrometheusHandle);

impl Recorder {
    /// Installs the process's recorder, which adds `labels` to every series.
    pub fn install(labels: &[(&str, &str)]) -> Result<Self, BuildError> {
        let label =
            |all: PrometheusBuilder, &(key, value): &(&str, &str)| all.add_global_label(key, value);
        let handle = labels.iter().fold(builder()?, label).install_recorder()?;
        let kept = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_EVERY).await;
                kept.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    pub fn render(&self) -> String {
        self.0.render()
    }
}

/// A histogram without buckets would be a summary, which cannot be added up across nodes.
fn builder() -> Result<PrometheusBuilder, BuildError> {
    let counts_and_sizes: Vec<_> = (0..=18).map(|power| 4_f64.powi(power)).collect();
    let faults = Matcher::Full("forkyard_page_fault_duration_seconds".to_owned());
    PrometheusBuilder::new()
        .set_buckets(&counts_and_sizes)?
        .set_buckets_for_metric(faults, &[&FAULT_SECONDS[..], &SECONDS[..]].concat())?
        .set_buckets_for_metric(Matcher::Suffix("_seconds".to_owned()), &SECONDS)
}

/// Makes a page of what `record` records. The process's recorder keeps each series for ever, so
/// this is for series that must be able to end.
pub fn page_of(record: impl FnOnce()) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, record);
    recorder.handle().render()
}

/// Merges pages that `render` made. The format allows each metric only one header, with all its
/// samples under that.
pub fn merge(pages: &[&str]) -> String {
    let mut metrics = BTreeMap::<&str, String>::new();
    for metric in pages.iter().flat_map(|page| page.split_terminator("\n\n")) {
        let Some(name) = metric.split(' ').nth(2) else { continue };
        let merged = metrics.entry(name).or_default();
        let has_header = !merged.is_empty();
        for line in metric.lines().filter(|line| !(has_header && line.starts_with('#'))) {
            merged.extend([line, "\n"]);
        }
    }
    metrics.into_values().collect()
}

#[test]
fn a_metric_that_two_processes_have_gets_one_header() {
    let page = |process: &'static str| {
        let recorder = builder().unwrap().add_global_label("process", process).build_recorder();
        metrics::with_local_recorder(&recorder, || {
            metrics::describe_counter!("a_total", "Both.");
            metrics::counter!("a_total").increment(1);
            metrics::gauge!(process).set(2);
        });
        recorder.handle().render()
    };
    let expected = [
        "# HELP a_total Both.\n# TYPE a_total counter\n",
        "a_total{process=\"b\"} 1\na_total{process=\"c\"} 1\n",
        "# TYPE b gauge\nb{process=\"b\"} 2\n# TYPE c gauge\nc{process=\"c\"} 2\n",
    ];
    assert_eq!(merge(&[page("b").as_str(), page("c").as_str(), ""]), expected.concat());
}

#[test]
fn every_histogram_has_buckets_that_suit_its_unit() {
    let recorder = builder().unwrap().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        metrics::histogram!("forkyard_a_seconds").record(0.000_2);
        metrics::histogram!("forkyard_b_bytes").record(4000);
    });
    let page = recorder.handle().render();
    for line in [
        "forkyard_a_seconds_bucket{le=\"0.0001\"} 0",
        "forkyard_a_seconds_bucket{le=\"0.00025\"} 1",
        "forkyard_b_bytes_bucket{le=\"4096\"} 1",
    ] {
        assert!(page.contains(line), "{page}");
    }
}
