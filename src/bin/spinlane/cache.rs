//! The memory of a run: its kind, its contents, which pages move, and the check of what arrived.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use spinlane::config::parse_size;
use spinlane::{Engine, Place, Plan, Pool, Region};

use crate::args::mebibytes;
use crate::failure::{Failure, Outcome, within};

/// A region is filled and checked through a buffer of this size, which stays in the CPU's cache.
pub const CHUNK_BYTES: u64 = 256 << 10;

/// The most that a run moves at once.
pub const MAX_TOTAL_BYTES: u64 = 1 << 40;

/// The most pages that it moves at once.
pub const MAX_PAGES: u64 = 1 << 25;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// Host memory that the engine allocates.
    #[default]
    Engine,
    /// A plain heap allocation.
    Caller,
    Gpu(u32),
}

impl Memory {
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    /// Zeroed memory, all of it backed by pages.
    pub fn region(self, engine: &Engine, len: u64) -> Outcome<Region> {
        Ok(match self {
            Self::Engine => engine.allocate(len, Place::Host)?,
            Self::Caller => engine.adopt(heap(len)?)?,
            Self::Gpu(ordinal) => engine.allocate(len, Place::Gpu(ordinal))?,
        })
    }

    #[allow(unsafe_code)]
    pub fn pool(self, engine: &Engine, slots: usize, slot_bytes: usize) -> Outcome<Pool> {
        Ok(match self {
            Self::Engine => engine.pool(slots, slot_bytes, Place::Host)?,
            Self::Caller => {
                let mut bytes = heap((slots * slot_bytes) as u64)?;
                // SAFETY: The vector is its own owner, and only the pool can reach it from here on.
                unsafe {
                    engine.pool_in(bytes.as_mut_ptr(), bytes.len() as u64, slot_bytes, bytes)
                }?
            }
            Self::Gpu(ordinal) => engine.pool(slots, slot_bytes, Place::Gpu(ordinal))?,
        })
    }
}

impl FromStr for Memory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let memory = match text.split_once(':').unwrap_or((&text, "0")) {
            ("gpu" | "cuda", ordinal) => ordinal.parse().ok().map(Self::Gpu),
            _ if text == "engine" => Some(Self::Engine),
            _ => (text == "caller").then_some(Self::Caller),
        };
        memory.ok_or("write engine, caller, gpu or gpu:N")
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Engine => f.write_str("engine"),
            Self::Caller => f.write_str("caller"),
            Self::Gpu(0) => f.write_str("gpu"),
            Self::Gpu(ordinal) => write!(f, "gpu:{ordinal}"),
        }
    }
}

/// A zeroed vector whose pages have been touched, unless that would exhaust the machine.
pub fn heap(len: u64) -> Outcome<Vec<u8>> {
    let available = std::fs::read_to_string("/proc/meminfo").ok().and_then(|text| {
        let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        line.trim_end_matches("kB").trim().parse::<u64>().ok()
    });
    let mut bytes = Vec::new();
    if available.is_some_and(|kib| len >> 10 > kib)
        || bytes.try_reserve_exact(len as usize).is_err()
    {
        return Err(Failure::new(format_args!(
            "cannot allocate {len} bytes: the machine has less memory free; ask for a smaller run"
        )));
    }
    // The optimiser must not turn this into a `calloc`, which touches nothing.
    let zeros = std::hint::black_box([0; 4096]);
    while let left @ 1.. = len as usize - bytes.len() {
        bytes.extend_from_slice(&zeros[..left.min(zeros.len())]);
    }
    Ok(bytes)
}

/// How much one transfer moves, and in which pages.
#[derive(Clone, Copy, clap::Args, Serialize, Deserialize)]
pub struct Load {
    /// The length of a page
    #[arg(long = "page", value_name = "BYTES", value_parser = parse_size, default_value = "4096")]
    pub page_bytes: u64,
    /// The MiB that one transfer moves
    #[arg(long = "total-mib", value_name = "N", value_parser = mebibytes, default_value = "320")]
    pub total_bytes: u64,
}

impl Load {
    pub fn check(self) -> Outcome<()> {
        within("--total-mib, in bytes,", self.total_bytes, 1, MAX_TOTAL_BYTES)?;
        let least = self.total_bytes.div_ceil(MAX_PAGES);
        within("--page, for this total,", self.page_bytes, least, self.total_bytes)
    }

    /// The whole pages in the total.
    pub fn pages(self) -> usize {
        (self.total_bytes / self.page_bytes) as usize
    }

    /// The bytes of those pages.
    pub fn bytes(self) -> u64 {
        self.pages() as u64 * self.page_bytes
    }
}

/// Which page goes where. Both processes deal the same from the same seed.
pub struct Deal {
    pub source: Vec<u32>,
    pub destination: Vec<u32>,
}

impl Deal {
    /// Picks `count` of `pages` pages at random, on each side.
    pub fn new(seed: u64, pages: usize, count: usize) -> Self {
        let pick = |seed: u64| {
            let mut all: Vec<u32> = (0..pages as u32).collect();
            for at in 0..count {
                let random = scramble(seed << 32 | at as u64);
                all.swap(at, at + ((u128::from(random) * (pages - at) as u128) >> 64) as usize);
            }
            all.truncate(count);
            all
        };
        Self { source: pick(2 * seed), destination: pick(2 * seed + 1) }
    }

    pub fn plan(&self, page_bytes: u64) -> Outcome<Plan> {
        Ok(Plan::pages(page_bytes, &self.source, &self.destination)?)
    }
}

/// SplitMix64's output for a counter.
pub fn scramble(counter: u64) -> u64 {
    let mut word = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Contents in which every 8-byte word tells its own position and its pattern.
#[derive(Clone, Copy)]
pub struct Pattern(pub u64);

impl Pattern {
    pub const SOURCE: Self = Self(1);
    pub const DESTINATION: Self = Self(2);

    /// Writes the bytes that belong at `offset`.
    pub fn write(self, offset: u64, bytes: &mut [u8]) {
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut word = (offset / 8).wrapping_mul(STEP).wrapping_add(scramble(self.0));
        let mut next = || {
            word = word.wrapping_add(STEP);
            word.to_le_bytes()
        };
        let skipped = (offset % 8) as usize;
        let (head, rest) = bytes.split_at_mut(((8 - skipped) % 8).min(bytes.len()));
        if skipped > 0 {
            head.copy_from_slice(&next()[skipped..][..head.len()]);
        }
        let (words, tail) = rest.as_chunks_mut();
        for each in words {
            *each = next();
        }
        tail.copy_from_slice(&next()[..tail.len()]);
    }

    /// A new region that holds this pattern.
    pub fn region(self, engine: &Engine, memory: Memory, len: u64) -> Outcome<Region> {
        let region = memory.region(engine, len)?;
        in_chunks(len, |offset, chunk| {
            self.write(offset, chunk);
            Ok(region.write(offset, chunk)?)
        })?;
        Ok(region)
    }
}

/// Visits `len` bytes in order, with each chunk's offset and a buffer of its length.
pub fn in_chunks(len: u64, mut visit: impl FnMut(u64, &mut [u8]) -> Outcome<()>) -> Outcome<()> {
    let mut buffer = vec![0; len.min(CHUNK_BYTES) as usize];
    (0..len).step_by(CHUNK_BYTES as usize).try_for_each(|offset| {
        visit(offset, &mut buffer[..(len - offset).min(CHUNK_BYTES) as usize])
    })
}

/// What a region of [`Pattern::DESTINATION`] must hold after deals from one of [`Pattern::SOURCE`].
pub struct Expected {
    page_bytes: u64,
    /// By page, the source page that was last dealt to it.
    sources: Vec<Option<u32>>,
}

impl Expected {
    pub fn new(page_bytes: u64, pages: usize) -> Self {
        Self { page_bytes, sources: vec![None; pages] }
    }

    pub fn apply(&mut self, deal: &Deal) {
        for (&source, &destination) in deal.source.iter().zip(&deal.destination) {
            self.sources[destination as usize] = Some(source);
        }
    }

    /// Checks every byte, so also that no page outside the deals was touched.
    pub fn matches(&self, region: &Region) -> Outcome<bool> {
        let (mut right, mut is_right) = (vec![0; CHUNK_BYTES as usize], true);
        in_chunks(self.sources.len() as u64 * self.page_bytes, |offset, chunk| {
            region.read(offset, chunk)?;
            let mut done = 0;
            while done < chunk.len() {
                let at = offset + done as u64;
                let inside = at % self.page_bytes;
                let len = (chunk.len() - done).min((self.page_bytes - inside) as usize);
                let (pattern, from) = match self.sources[(at / self.page_bytes) as usize] {
                    Some(page) => (Pattern::SOURCE, u64::from(page) * self.page_bytes + inside),
                    None => (Pattern::DESTINATION, at),
                };
                pattern.write(from, &mut right[done..][..len]);
                done += len;
            }
            is_right &= *chunk == right[..done];
            Ok(())
        })?;
        Ok(is_right)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_of_a_pattern_agrees_with_the_whole() {
        let mut whole = [0; 64];
        Pattern::SOURCE.write(0, &mut whole);
        for (start, len) in (0..32).flat_map(|start| (0..32).map(move |len| (start, len))) {
            let mut part = vec![0; len];
            Pattern::SOURCE.write(start as u64, &mut part);
            assert_eq!(part, whole[start..][..len]);
        }
    }

    #[test]
    fn a_deal_picks_no_page_twice_and_shuffles_both_sides() {
        let Deal { mut source, destination } = Deal::new(3, 100, 100);
        assert!(source != destination && !source.is_sorted() && !destination.is_sorted());
        source.sort_unstable();
        assert!(source.into_iter().eq(0..100));
    }

    #[test]
    fn one_wrong_byte_anywhere_fails_the_check() {
        let engine = Engine::builder().transport(spinlane::Transport::Tcp).start().unwrap();
        let region = Pattern::DESTINATION.region(&engine, Memory::Caller, 4 * 13).unwrap();
        let mut expected = Expected::new(13, 4);
        assert!(expected.matches(&region).unwrap());
        expected.apply(&Deal { source: vec![3], destination: vec![1] });
        assert!(!expected.matches(&region).unwrap());
        let mut page = [0; 13];
        Pattern::SOURCE.write(3 * 13, &mut page);
        region.write(13, &page).unwrap();
        for offset in 0..region.len() {
            assert!(expected.matches(&region).unwrap());
            let mut byte = [0];
            region.read(offset, &mut byte).unwrap();
            region.write(offset, &[byte[0] ^ 1]).unwrap();
            assert!(!expected.matches(&region).unwrap());
            region.write(offset, &byte).unwrap();
        }
    }
}
