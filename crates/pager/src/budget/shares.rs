//! Decides which guests have more than their share of memory.

/// What one guest holds, and the size of its memory.
#[derive(Clone, Copy)]
pub struct Holding {
    pub bytes: u64,
    pub size: u64,
}

impl Holding {
    /// The part of its size that the guest holds, in millionths.
    pub fn fullness(self) -> u64 {
        (u128::from(self.bytes) * 1_000_000 / u128::from(self.size.max(1))) as u64
    }
}

/// Returns the fullness above which a guest is over its share, if guests together must give up
/// `excess` bytes. Shares go by size, and what one guest leaves of its share goes to the others. So
/// the guests over their shares are the fullest ones, and no more of them than it takes.
pub fn fair_fullness(mut holdings: Vec<Holding>, excess: u64) -> u64 {
    holdings.sort_by_key(|holding| holding.fullness());
    let mut left = Holding {
        bytes: holdings.iter().map(|it| it.bytes).sum::<u64>().saturating_sub(excess),
        size: holdings.iter().map(|it| it.size).sum(),
    };
    for holding in holdings {
        if holding.fullness() > left.fullness() {
            return left.fullness();
        }
        left = Holding {
            bytes: left.bytes.saturating_sub(holding.bytes),
            size: left.size - holding.size,
        };
    }
    u64::MAX
}

#[test]
fn only_the_fullest_guests_are_over_their_shares() {
    let over = |guests: &[(u64, u64)], excess| {
        let holdings: Vec<_> =
            guests.iter().map(|&(bytes, size)| Holding { bytes, size }).collect();
        let fair = fair_fullness(holdings.clone(), excess);
        holdings.iter().filter(|it| it.fullness() > fair).map(|it| it.bytes).collect::<Vec<_>>()
    };
    // Idle guests leave their shares to the busy ones, and a large guest has a large share.
    let guests = [(10, 500), (10, 500), (10, 500), (200, 500), (450, 500), (900, 4000)];
    assert_eq!(over(&guests, 0), [0; 0]);
    assert_eq!(over(&guests, 100), [450]);
    assert_eq!(over(&guests, 300), [200, 450]);
    assert_eq!(over(&guests, 2000).len(), guests.len());
}
