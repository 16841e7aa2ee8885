//! How many bytes a rail may have in flight while it shares a peer's transfers with others.
//!
//! A slow rail needs a short window, or every transfer would end with a long wait for it. But a
//! stripe is also late when a poller has lost its core, or when all rails queue for one bus, and
//! then a shorter window only starves its rail. So a window heads for a size that is in inverse
//! proportion to its stripes' time: rails that are equally late get equal windows, whatever they
//! had before, and a rail that is late by chance keeps enough to show its speed.

const SHORTEST_BYTES: u64 = 64 << 10;
const FIRST_BYTES: u64 = 256 << 10;

/// A rail whose stripes take no longer gets the longest window. It is above a scheduler's time slice.
const BRISK_NS: u64 = 10_000_000;

/// A shorter stripe is not worth another rail's doorbell and fence.
const SPLIT_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy)]
pub(super) struct Window {
    bytes: u64,
}

impl Window {
    pub const FIRST: Self = Self { bytes: FIRST_BYTES };

    pub fn bytes(self) -> u64 {
        self.bytes
    }

    /// The longest stripe of a transfer that has so many bytes left for so many rails. Stripes
    /// shorten towards its end, so that a short transfer takes every rail, and all finish together.
    pub fn stripe_bytes(self, left_bytes: u64, rails: u32) -> u64 {
        (self.bytes / 4).min((left_bytes / u64::from(rails)).max(SPLIT_BYTES))
    }

    /// Takes the time of a stripe that has ended, and that was among `in_flight` bytes. In the time
    /// of one window it goes half of the way, and at most doubles.
    pub fn follow(&mut self, [stripe, in_flight]: [u64; 2], took_ns: u64, longest_bytes: u64) {
        let (bytes, stripe) = (self.bytes, stripe.min(self.bytes));
        if stripe == 0 || (bytes == longest_bytes && took_ns <= BRISK_NS) {
            return;
        }
        // Aimed past the longest, so that a brisk rail gets there.
        let goal = longest_bytes * BRISK_NS / took_ns.max(BRISK_NS / 4);
        let step = (goal.abs_diff(bytes) * stripe / (2 * bytes)).min(stripe);
        let followed = match goal < bytes {
            true => bytes - step,
            // A light load says nothing of what the rail can take. One whole stripe is not light.
            false if 8 * in_flight >= bytes => bytes + step,
            false => bytes,
        };
        self.bytes = followed.clamp(SHORTEST_BYTES, longest_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST_BYTES: u64 = 4 << 20;

    /// Keeps two windows full until they have settled. `took_ns` gives a stripe's time on each.
    fn settle(first: [u64; 2], took_ns: impl Fn([u64; 2]) -> [u64; 2]) -> [u64; 2] {
        let mut windows = first.map(|bytes| Window { bytes });
        for _ in 0..200 {
            let times = took_ns(windows.map(Window::bytes));
            for (window, took_ns) in windows.iter_mut().zip(times) {
                window.follow([window.bytes / 4, window.bytes], took_ns, LONGEST_BYTES);
            }
        }
        windows.map(Window::bytes)
    }

    #[test]
    fn rails_behind_one_queue_end_with_equal_windows() {
        for ns_per_byte in [1, 16, 200] {
            let queued = |[a, b]: [u64; 2]| [(a + b) * ns_per_byte; 2];
            let [a, b] = settle([LONGEST_BYTES, SHORTEST_BYTES], queued);
            assert!(a.abs_diff(b) < a / 100, "{a} and {b}");
        }
    }

    #[test]
    fn only_a_slow_rail_has_a_short_window() {
        let [fast, slow] = settle([FIRST_BYTES; 2], |[a, b]| [a / 50, b * 2000]);
        assert!(fast == LONGEST_BYTES && slow < FIRST_BYTES, "{fast} and {slow}");
    }

    #[test]
    fn a_light_load_widens_no_window() {
        let mut window = Window::FIRST;
        (0..1000).for_each(|_| window.follow([4096; 2], 10_000, LONGEST_BYTES));
        assert_eq!(window.bytes(), FIRST_BYTES);
    }
}
