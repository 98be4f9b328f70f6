//! Which request a piece of work is for, in the terms of W3C Trace Context.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{InvalidName, RequestId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    /// The request's id is also the trace's id.
    pub request: RequestId,
    /// The span that the work is part of.
    pub span: u64,
}

/// Formats the trace as the value of a `traceparent` header.
impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{:016x}-01", self.request, self.span)
    }
}

impl FromStr for Trace {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let mut fields = text.split('-').skip(1);
        let request = fields.next().and_then(|id| id.parse::<RequestId>().ok());
        let span = fields.next().and_then(|id| u64::from_str_radix(id, 16).ok());
        match (request, span) {
            (Some(request), Some(span @ 1..)) if request.0 != [0; 16] => Ok(Self { request, span }),
            _ => Err(InvalidName::new("traceparent", text, "a trace's id and a span's")),
        }
    }
}

#[test]
fn a_traceparent_is_read_unless_an_id_is_missing_or_zero() {
    let header = format!("00-{}-00000000000000ff-01", "ab".repeat(16));
    assert_eq!(header.parse::<Trace>().unwrap().to_string(), header);
    for bad in [String::new(), header.replace("ab", "00"), header.replace("ff", "00")] {
        assert!(bad.parse::<Trace>().is_err(), "{bad}");
    }
}
