//! Tables, whose cells may contain anyone's text.

use std::time::{Duration, SystemTime};

use forkyard_api_types::Time;

use super::{printable, shorten};

const MAX_CELL_CHARS: usize = 200;
pub const NOTHING: &str = "-";

pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows =
        rows.into_iter().map(|row| row.map(|text| printable(&shorten(&text, MAX_CELL_CHARS))));
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn optional(text: &Option<String>) -> String {
    text.as_deref().unwrap_or(NOTHING).to_owned()
}

pub fn bytes(count: u64) -> String {
    indicatif::BinaryBytes(count).to_string()
}

/// Shows how long it is from `now` until `time`.
pub fn until(time: Option<Time>, now: SystemTime) -> String {
    time.map_or(NOTHING.into(), |time| span(now, time.into()))
}

pub fn since(time: Time, now: SystemTime) -> String {
    span(time.into(), now)
}

/// Shows the time from `start` to `end` in its two largest units.
fn span(start: SystemTime, end: SystemTime) -> String {
    let seconds = end.duration_since(start).unwrap_or_default().as_secs();
    let span = humantime::format_duration(Duration::from_secs(seconds));
    span.to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
}
