//! The kinds of request, and how often each comes.

use std::collections::BTreeMap;
use std::str::FromStr;

use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Create,
    Fork,
    Exec,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Fork => "fork",
            Self::Exec => "exec",
        }
    }
}

#[derive(Debug, Clone)]
pub struct Mix {
    /// The kinds that have a weight.
    pub kinds: Vec<Kind>,
    weights: WeightedIndex<u64>,
}

impl Mix {
    pub fn pick(&self) -> Kind {
        self.kinds[self.weights.sample(&mut rand::rng())]
    }

    pub fn needs_parents(&self) -> bool {
        self.kinds != [Kind::Create]
    }
}

impl FromStr for Mix {
    type Err = String;

    /// A kind with no weight has 1.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut weights = BTreeMap::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let (name, weight) = part.split_once('=').unwrap_or((part, "1"));
            let name = name.trim();
            let weight = weight.trim();
            let kind = ([Kind::Create, Kind::Fork, Kind::Exec].into_iter())
                .find(|kind| name.eq_ignore_ascii_case(kind.name()))
                .ok_or_else(|| format!("{name:?} is not create, fork or exec"))?;
            let weight: u32 = (weight.parse())
                .map_err(|_| format!("the weight of {name} is {weight:?}; use a whole number"))?;
            if weights.insert(kind, u64::from(weight)).is_some() {
                return Err(format!("{name} comes twice"));
            }
        }
        weights.retain(|_, weight| *weight > 0);
        Ok(Self {
            kinds: weights.keys().copied().collect(),
            weights: WeightedIndex::new(weights.values())
                .map_err(|_| "no kind has a weight; write something like fork=3,exec=1")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mix_is_read_as_people_type_it() {
        let mix: Mix = " Exec = 3, FORK,create=0,\r\n".parse().unwrap();
        assert_eq!(mix.kinds, [Kind::Fork, Kind::Exec]);
        assert_eq!(mix.weights.weights().collect::<Vec<_>>(), [1, 3]);
        for (text, cause) in [
            ("", "no kind has a weight"),
            ("fork=0", "no kind has a weight"),
            ("pause=1", "\"pause\" is not"),
            ("fork=0.5", "whole number"),
            ("fork,fork=2", "twice"),
        ] {
            assert!(text.parse::<Mix>().unwrap_err().contains(cause), "{text}");
        }
    }
}
