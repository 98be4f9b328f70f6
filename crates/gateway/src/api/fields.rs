//! Fields that several requests have.

use std::ops::RangeInclusive;
use std::time::Duration;

use forkyard_model::limits::{BASE_MEMORY_MIB, BASE_VCPUS, TEMPLATE_DISK_MIB};
use forkyard_model::{Contents, Size};
use serde_json::Value;

use super::{Answer, Api};
use crate::api_error::ApiError;

/// The longest retention or time to live is 100 years.
const MAX_KEPT_SECONDS: u64 = 100 * 366 * 24 * 3600;

impl Api {
    /// Converts a request's `timeout` to a lifetime, which is the region's default if there is
    /// none.
    pub fn lifetime(&self, timeout: Option<i64>) -> Answer<Duration> {
        Ok(timeout.map_or(Ok(self.operations.default_lifetime()), forkyard_model::lifetime)?)
    }
}

/// Checks a retention or a time to live. `None` means that there is no end.
pub fn parse_retention(field: &str, seconds: Option<i64>) -> Answer<Option<Duration>> {
    let Some(seconds) = seconds else { return Ok(None) };
    match u64::try_from(seconds) {
        Ok(seconds @ 1..=MAX_KEPT_SECONDS) => Ok(Some(Duration::from_secs(seconds))),
        _ => Err(ApiError::bad_request(format_args!(
            "{field} of {seconds} is out of range: use 1 to {MAX_KEPT_SECONDS}, or null for no end"
        ))),
    }
}

/// Checks the vCPUs, the memory and the disk that a request asks for, each under its field's name.
pub fn parse_size([vcpus, memory, disk]: [(&str, Option<u32>); 3]) -> Answer<Size> {
    Ok(Size {
        vcpus: in_range(vcpus, BASE_VCPUS)?,
        memory_mib: in_range(memory, BASE_MEMORY_MIB)?.map(|mib| mib.next_multiple_of(2)),
        disk_mib: in_range(disk, TEMPLATE_DISK_MIB)?,
        may_boot: false,
    })
}

pub fn in_range(
    (field, value): (&str, Option<u32>),
    range: RangeInclusive<u32>,
) -> Answer<Option<u32>> {
    match value {
        Some(value) if !range.contains(&value) => Err(ApiError::bad_request(format_args!(
            "{field} of {value} is out of range: use {} to {}",
            range.start(),
            range.end()
        ))),
        _ => Ok(value),
    }
}

/// Converts a request's `memory` flag to the contents of a snapshot.
pub fn contents(memory: Option<bool>) -> Contents {
    if memory.unwrap_or(true) { Contents::Everything } else { Contents::DiskOnly }
}

/// Refuses the first unsupported field that is set. Each entry has the field's name, whether it is
/// set, and why it is not supported.
pub fn refuse_any<const N: usize>(fields: [(&str, bool, &str); N]) -> Answer<()> {
    match fields.into_iter().find(|(_, asked, _)| *asked) {
        Some((field, _, reason)) => Err(ApiError::unsupported(field, reason)),
        None => Ok(()),
    }
}

/// Whether a value is anything but absent or empty.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => true,
    }
}
