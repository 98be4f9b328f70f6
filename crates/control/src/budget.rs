//! Keeps the leader's proposals within the catalog's budget of bytes.
//!
//! Concurrent requests are all checked before any is applied. So each reserves its growth, in the
//! leader's memory, until its commit has returned.

use std::collections::BTreeMap;

use forkyard_catalog::{Catalog, Command, Growth, Rejection};
use forkyard_model::TeamName;
use parking_lot::Mutex;

pub struct Budget {
    pub bytes: u64,
    reserved: Mutex<BTreeMap<TeamName, u64>>,
}

pub struct Reservation<'a> {
    budget: &'a Budget,
    growth: Growth,
}

impl Budget {
    pub fn of_mib(mib: u64) -> Self {
        Self { bytes: mib << 20, reserved: Mutex::default() }
    }

    /// Reserves the room that a command needs, or returns `None` if it needs none.
    pub fn reserve(
        &self,
        catalog: &Catalog,
        command: &Command,
    ) -> Result<Option<Reservation<'_>>, Rejection> {
        let Some(growth) = catalog.growth(command) else { return Ok(None) };
        let mut reserved = self.reserved.lock();
        catalog.check_budget(self.bytes, &growth, &reserved)?;
        *reserved.entry(growth.team.clone()).or_default() += growth.bytes;
        Ok(Some(Reservation { budget: self, growth }))
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut reserved = self.budget.reserved.lock();
        let left =
            reserved.remove(&self.growth.team).unwrap_or(0).saturating_sub(self.growth.bytes);
        if left > 0 {
            reserved.insert(self.growth.team.clone(), left);
        }
    }
}
