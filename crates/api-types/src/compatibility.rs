//! Lets a client read the answers of a gateway that is newer than it is.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

/// A value of an enum to which a later release may add variants.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Extensible<T> {
    Known(T),
    Unknown(String),
}

impl<T> From<T> for Extensible<T> {
    fn from(known: T) -> Self {
        Self::Known(known)
    }
}

/// Shows the variant's name as the API spells it.
impl<T: Serialize> fmt::Display for Extensible<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Serde gives a flattened struct only the fields that it has, so it meets no unknown one.
#[derive(Deserialize)]
struct Lenient<T> {
    #[serde(flatten)]
    known: T,
}

/// Reads a struct that refuses unknown fields in a request, and skips them instead.
pub fn lenient<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<T, D::Error> {
    Lenient::deserialize(from).map(|Lenient { known }| known)
}

/// Reads each item of a list as [`lenient`] does.
pub fn lenient_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    Ok(Vec::deserialize(from)?.into_iter().map(|Lenient { known }| known).collect())
}
