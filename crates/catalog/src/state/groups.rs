//! The collection that most indexes are made of.

use std::collections::{BTreeMap, BTreeSet};

/// An ordered set of values for each key. A key whose set becomes empty is removed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Groups<K, V>(BTreeMap<K, BTreeSet<V>>);

impl<K, V> Default for Groups<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> Groups<K, V> {
    pub fn set(&self, key: &K) -> Option<&BTreeSet<V>> {
        self.0.get(key)
    }

    pub fn get(&self, key: &K) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.set(key).into_iter().flatten()
    }

    pub fn count(&self, key: &K) -> usize {
        self.set(key).map_or(0, BTreeSet::len)
    }

    pub fn largest(&self) -> Option<&BTreeSet<V>> {
        self.0.values().max_by_key(|set| set.len())
    }

    pub fn has(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn set_member(&mut self, key: K, value: V, present: bool) {
        if present {
            self.0.entry(key).or_default().insert(value);
        } else if self.0.get_mut(&key).is_some_and(|set| set.remove(&value) && set.is_empty()) {
            self.0.remove(&key);
        }
    }
}
