//! The limits on one sandbox's bandwidth, connections and queries.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use async_speed_limit::Limiter;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Config;
use crate::stats::Refusal;

/// A sandbox is guaranteed this many connections, however many its neighbours have taken.
const OWN_CONNECTIONS: usize = 32;
/// The largest size of the worker's pool. More connections would use up the host's ports.
const MAX_POOLED_CONNECTIONS: u64 = 16_384;
/// The limit on datagrams and SYNs, which the worker reads one at a time.
const PACKETS_PER_SECOND: f64 = 20_000.0;

/// Makes the worker's pool of connections. A connection has two descriptors, and half of the
/// worker's descriptors are kept for its other work.
pub fn pool() -> Arc<Semaphore> {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Arc::new(Semaphore::new((descriptors / 4).min(MAX_POOLED_CONNECTIONS) as usize))
}

pub struct Limits {
    pub bytes: Limiter,
    pub packets: Limiter,
    pub queries: Limiter,
    new_connections: Limiter,
    connections: Arc<Semaphore>,
    own: Arc<Semaphore>,
    pool: Arc<Semaphore>,
}

/// One connection's permits: one of the sandbox's limit, and one of its guarantee or of the
/// worker's pool.
pub type ConnectionPermit = [OwnedSemaphorePermit; 2];

impl Limits {
    pub fn new(config: &Config, pool: Arc<Semaphore>) -> Self {
        // A limiter refuses the very last unit of its burst, so the rate is raised by a half.
        let per_second = |count: NonZeroU32| {
            <Limiter>::builder(f64::from(count.get()) + 0.5).refill(Duration::from_secs(1)).build()
        };
        Self {
            bytes: Limiter::new(f64::from(config.megabits_per_second.get()) * 1e6 / 8.0),
            packets: Limiter::new(PACKETS_PER_SECOND),
            queries: per_second(config.queries_per_second),
            new_connections: per_second(config.connections_per_second),
            connections: Arc::new(Semaphore::new(config.connections.get() as usize)),
            own: Arc::new(Semaphore::new(OWN_CONNECTIONS)),
            pool,
        }
    }

    /// Takes a [`Limits::permit`], and also counts against the rate of new connections.
    pub fn open(&self) -> Result<ConnectionPermit, Refusal> {
        let permit = self.permit()?;
        take(&self.new_connections, 1).map(|()| permit)
    }

    pub fn permit(&self) -> Result<ConnectionPermit, Refusal> {
        let one_of = |permits: &Arc<Semaphore>| permits.clone().try_acquire_owned().ok();
        let counted = one_of(&self.connections).ok_or(Refusal::Connections)?;
        let placed = one_of(&self.own).or_else(|| one_of(&self.pool)).ok_or(Refusal::WorkerFull)?;
        Ok([counted, placed])
    }
}

/// Takes `amount` from a limiter, for traffic that is refused, not delayed, when it is over its
/// rate.
pub fn take(limiter: &Limiter, amount: usize) -> Result<(), Refusal> {
    if limiter.consume_duration(amount).is_zero() {
        return Ok(());
    }
    limiter.unconsume(amount);
    Err(Refusal::Rate)
}

#[test]
fn a_sandbox_keeps_its_own_connections_when_a_neighbour_has_emptied_the_pool() {
    let pool = Arc::new(Semaphore::new(8));
    let [greedy, modest] = [(); 2].map(|()| Limits::new(&Config::default(), pool.clone()));
    let all_of = |it: &Limits| std::iter::from_fn(|| it.open().ok()).collect::<Vec<_>>();
    let taken = all_of(&greedy);
    assert_eq!((taken.len(), all_of(&modest).len()), (OWN_CONNECTIONS + 8, OWN_CONNECTIONS));
    drop(taken);
    assert_eq!(all_of(&modest).len(), OWN_CONNECTIONS + 8);
}
