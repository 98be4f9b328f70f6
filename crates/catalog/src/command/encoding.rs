//! How a [`Proposal`] is stored and sent.
//!
//! The log's format has the actor and the trace as two more variants of [`Command`], each of which
//! wraps the rest. Either is left out if the proposal lacks it:
//!
//! ```text
//! Traced { trace, command: By { actor, now, command: Fork { .. } } }
//! ```
//!
//! So no command may be named `Traced` or `By`. Both directions take one pass, and neither copies
//! or buffers the command.

use std::fmt;

use forkyard_model::{Actor, Trace, UnixMillis};
use serde::de::value::{EnumAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, EnumAccess, VariantAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Attribution, Command, Proposal};

#[derive(Serialize, Deserialize)]
struct Traced<C> {
    trace: Trace,
    command: C,
}

#[derive(Serialize, Deserialize)]
struct By<A, C> {
    actor: A,
    now: UnixMillis,
    command: C,
}

#[derive(Serialize)]
enum Wrapper<'a, C> {
    Traced(Traced<C>),
    By(By<&'a Actor, C>),
}

impl Serialize for Proposal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let command = &self.command;
        let by =
            self.audit.as_ref().map(|it| Wrapper::By(By { actor: &it.actor, now: it.at, command }));
        match (self.trace, by) {
            (None, None) => command.serialize(serializer),
            (None, Some(by)) => by.serialize(serializer),
            (Some(trace), None) => Wrapper::Traced(Traced { trace, command }).serialize(serializer),
            (Some(trace), Some(by)) => {
                Wrapper::Traced(Traced { trace, command: by }).serialize(serializer)
            }
        }
    }
}

impl<'de> Deserialize<'de> for Proposal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_enum("Command", &[], ProposalVisitor)
    }
}

struct ProposalVisitor;

impl<'de> Visitor<'de> for ProposalVisitor {
    type Value = Proposal;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a command")
    }

    fn visit_enum<A: EnumAccess<'de>>(self, data: A) -> Result<Proposal, A::Error> {
        let (name, body): (String, _) = data.variant()?;
        match name.as_str() {
            "Traced" => {
                let Traced::<Proposal> { trace, command } = body.newtype_variant()?;
                Ok(Proposal { trace: Some(trace), ..command })
            }
            "By" => {
                let By { actor, now, command } = body.newtype_variant()?;
                Ok(Proposal { audit: Some(Attribution { actor, at: now }), trace: None, command })
            }
            name => {
                let variant = EnumAccessDeserializer::new(NamedVariant { name, body });
                Command::deserialize(variant).map(Proposal::from)
            }
        }
    }
}

/// A variant whose name has been read already. It gives that name again, to `Command`'s decoder.
struct NamedVariant<'a, V> {
    name: &'a str,
    body: V,
}

impl<'de, V: VariantAccess<'de>> EnumAccess<'de> for NamedVariant<'_, V> {
    type Error = V::Error;
    type Variant = V;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, V), V::Error> {
        let name = seed.deserialize(StrDeserializer::<V::Error>::new(self.name))?;
        Ok((name, self.body))
    }
}
