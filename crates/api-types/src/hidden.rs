//! Keeps secrets out of the refusal of a malformed request.

use std::fmt;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};

/// A field whose text an error must not quote, as serde's own errors would.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Hidden<T>(pub T);

impl<'de, T: DeserializeOwned> Deserialize<'de> for Hidden<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wrong = |_| D::Error::custom("a value is of the wrong type; each must be a string");
        T::deserialize(deserializer).map(Self).map_err(wrong)
    }
}

impl<T> fmt::Debug for Hidden<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hidden")
    }
}
