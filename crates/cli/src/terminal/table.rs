//! Tables, whose cells may hold anyone's text.

use std::time::{Duration, SystemTime};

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

/// How long it is from `now` to an RFC 3339 time.
pub fn until(time: Option<&str>, now: SystemTime) -> String {
    span(time, |time| time.duration_since(now).unwrap_or_default())
}

pub fn since(time: &str, now: SystemTime) -> String {
    span(Some(time), |time| now.duration_since(time).unwrap_or_default())
}

/// In its two largest units.
fn span(time: Option<&str>, measure: impl Fn(SystemTime) -> Duration) -> String {
    let Some(Ok(time)) = time.map(humantime::parse_rfc3339) else {
        return time.unwrap_or(NOTHING).to_owned();
    };
    let span = humantime::format_duration(Duration::from_secs(measure(time).as_secs()));
    span.to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
}
