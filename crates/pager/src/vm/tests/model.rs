//! Random histories of guests on two hosts, checked against plain arrays.

use std::ops::Range;

use forkyard_model::SnapshotId;
use forkyard_snapshot_format::PAGE_BYTES;
use proptest::prelude::{ProptestConfig, proptest};
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use super::block_on;
use super::guest::{DISK_BYTES, Guest, MEMORY_BYTES, Region, TestSnapshot};
use crate::image::merge::MAX_LAYERS;
use crate::layer::Prefer;

const GENERATIONS: usize = 110;
const STEPS_A_GENERATION: usize = 16;

/// Each generation of the lineage writes its own page here, so that its layers stay in use.
const RESERVED_BYTES: usize = GENERATIONS * PAGE_BYTES;

const MAX_GUESTS: usize = 5;
const MAX_SNAPSHOTS: usize = 6;

struct World {
    region: Region,
    random: StdRng,
    /// The first guest is the head of the lineage.
    guests: Vec<Guest>,
    /// Each snapshot, with whether it is in the store.
    snapshots: Vec<(TestSnapshot, bool)>,
    /// The snapshots that are borrowed and not uploaded yet, with their hosts, in the order in
    /// which they were first borrowed.
    lent: Vec<(usize, SnapshotId)>,
}

impl World {
    fn range(&mut self, within: Range<usize>) -> Range<usize> {
        let longest = [64, 3 * PAGE_BYTES, 24 * PAGE_BYTES, 150 * PAGE_BYTES];
        let longest = longest[self.random.random_range(0..longest.len())];
        let unit = [1, 512, PAGE_BYTES][self.random.random_range(0..3)];
        let start = self.random.random_range(within.clone()) / unit * unit;
        let length = self.random.random_range(1..longest).next_multiple_of(unit);
        start..within.end.min(start + length)
    }

    fn contents(&mut self, length: usize) -> Vec<u8> {
        // The pattern's length is prime, so a page in the wrong place shows.
        let mut pattern = [0; 251];
        if self.random.random_ratio(5, 6) {
            self.random.fill_bytes(&mut pattern);
        }
        let mut bytes = pattern.repeat(length.div_ceil(pattern.len()));
        bytes.truncate(length);
        bytes
    }

    fn step(&mut self) {
        let guest = self.random.random_range(0..self.guests.len());
        let snapshot = self.random.random_range(0..self.snapshots.len());
        match self.random.random_range(0..29) {
            0..6 => {
                let range = self.range(RESERVED_BYTES..MEMORY_BYTES);
                let bytes = self.contents(range.len());
                self.guests[guest].write(range.start, &bytes);
            }
            6..9 => {
                let range = self.range(RESERVED_BYTES..DISK_BYTES);
                let bytes = self.contents(range.len());
                self.guests[guest].write_disk(range.start, &bytes);
            }
            9..13 => {
                let memory = self.range(0..MEMORY_BYTES);
                let disk = self.range(0..DISK_BYTES);
                self.guests[guest].check_memory(memory);
                self.guests[guest].check_disk(disk);
            }
            13 => self.capture(guest),
            14 if self.guests.len() < MAX_GUESTS => {
                let child = self.child(snapshot);
                self.guests.push(child);
            }
            14 | 15 if guest > 0 => self.guests.remove(guest).check_and_close(),
            // A snapshot that is in the store can still be started from, with its layers trimmed.
            16 if self.snapshots[snapshot].1 => self.region.release(&self.snapshots[snapshot].0),
            17 => self.guests[guest].vm.record_working_set().unwrap(),
            18 | 19 => {
                let range = self.range(RESERVED_BYTES..MEMORY_BYTES);
                self.guests[guest].free(range);
            }
            20 => {
                let range = self.range(RESERVED_BYTES..DISK_BYTES);
                self.guests[guest].discard(range);
            }
            21..24 => {
                let first = self.random.random_range(0..3) * 300;
                self.guests[guest].shrink(first..self.random.random_range(first + 1..=1024));
            }
            24 | 25 => {
                let prefer =
                    [Prefer::QuickReturn, Prefer::QuickRelief][self.random.random_range(0..2)];
                self.region.evict(self.guests[guest].host, prefer);
            }
            26 => block_on(async { self.guests[guest].vm.forget_freed() }),
            _ => block_on(self.region.hosts[self.guests[guest].host].trim()).unwrap(),
        }
    }

    fn capture(&mut self, guest: usize) {
        if self.snapshots.len() == MAX_SNAPSHOTS {
            let (released, _) = self.snapshots.remove(self.random.random_range(0..MAX_SNAPSHOTS));
            if self.lent.contains(&(released.host, released.id)) {
                self.upload_lent();
            }
            self.region.release(&released);
        }
        self.snapshots.push((self.guests[guest].capture(), false));
    }

    fn child(&mut self, snapshot: usize) -> Guest {
        let (captured, stored) = &self.snapshots[snapshot];
        let host = self.random.random_range(0..2);
        let source = (captured.host, captured.id);
        if host == captured.host || *stored {
            return self.region.child(host, captured);
        }
        if !self.lent.contains(&source) {
            self.lent.push(source);
        }
        if self.random.random() {
            return self.region.borrower(captured);
        }
        self.upload_lent();
        self.region.child(host, &self.snapshots[snapshot].0)
    }

    fn upload_lent(&mut self) {
        for (host, id) in self.lent.drain(..) {
            self.region.lenders[host].upload(id);
            self.snapshots.iter_mut().for_each(|(captured, stored)| *stored |= captured.id == id);
        }
    }

    /// Returns how many layers the lineage's memory and disk now use.
    fn generation(&mut self, number: usize) -> [usize; 2] {
        self.guests[0].write(number * PAGE_BYTES, &[number as u8 + 1]);
        self.guests[0].write_disk(number * PAGE_BYTES, &[number as u8 + 1]);
        self.capture(0);
        let image = self.guests[0].vm.base.lock().clone();
        if self.random.random_ratio(1, 12) {
            let child = self.child(self.snapshots.len() - 1);
            std::mem::replace(&mut self.guests[0], child).check_and_close();
        }
        (0..STEPS_A_GENERATION).for_each(|_| self.step());
        [image.memory.layers().len(), image.disk.layers().len()]
    }
}

fn run_history(seed: u64) {
    let region = Region::new();
    let guests = vec![region.boot()];
    let mut world = World {
        region,
        random: StdRng::seed_from_u64(seed),
        guests,
        snapshots: vec![],
        lent: vec![],
    };
    let layers: Vec<_> = (0..GENERATIONS).map(|number| world.generation(number)).collect();
    for space in 0..2 {
        assert!(layers.iter().all(|counts| counts[space] <= MAX_LAYERS));
        assert!(layers.windows(2).any(|pair| pair[1][space] + 16 < pair[0][space]), "no merge");
    }
    world.guests.drain(..).for_each(Guest::check_and_close);
    for snapshot in 0..world.snapshots.len() {
        world.child(snapshot).check_and_close();
    }
    world.upload_lent();
    world.snapshots.iter().for_each(|(captured, _)| world.region.release(captured));
    world.region.assert_empty();
}

fn config() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    // A case is a whole history, and a smaller seed is no simpler one.
    ProptestConfig { cases: config.cases.div_ceil(64), max_shrink_iters: 0, ..config }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_guest_has_what_it_and_its_ancestors_wrote(seed: u64) {
        run_history(seed);
    }
}
