//! What this process has mapped where, and with which rights. Asking touches no page.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::mm::{self, MsyncFlags};
use rustix::param::page_size;

use crate::error::{Error, ErrorKind, Result, Size};

/// `PROCMAP_QUERY` of linux/fs.h, which Linux 6.11 added, and the rights in its answer.
const QUERY: u32 = 0xc068_6611;
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;

/// The head of `struct procmap_query`. The kernel takes the rest as zeros.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    query_addr: u64,
    vma_start: u64,
    vma_end: u64,
    vma_flags: u64,
}

/// Serves one call: what an older kernel has listed is not read again.
pub(crate) struct Maps {
    file: Option<BufReader<File>>,
    /// Where the kernel answers no query, the mappings that have been read so far, in order.
    listed: Option<Vec<(Range<u64>, u64)>>,
}

impl Maps {
    pub fn open() -> Self {
        Self { file: File::open("/proc/self/maps").ok().map(BufReader::new), listed: None }
    }

    /// As on a kernel that answers no query.
    #[cfg(test)]
    pub fn listing() -> Self {
        Self { listed: Some(Vec::new()), ..Self::open() }
    }

    /// Checks that the range can be read, and if `must_write` written. Says if it can be written.
    pub fn check(&mut self, (address, len): (u64, u64), must_write: bool) -> Result<bool> {
        let refuse = |cause: String| {
            let action = format!("use {} at {address:#x}", Size(len));
            Err(Error::new(ErrorKind::InvalidInput, action, cause)
                .remedy("pass the address and length of a live allocation"))
        };
        let Some(end) = address.checked_add(len) else {
            return refuse("it passes the end of the address space".into());
        };
        if self.file.is_none() && len > 0 {
            // Without /proc the rights cannot be known, but a hole still shows.
            let slack = address as usize % page_size();
            let (start, len) = (address as usize - slack, len as usize + slack);
            // SAFETY: An asynchronous `msync` only checks the range.
            return match unsafe { mm::msync(start as *mut _, len, MsyncFlags::ASYNC) } {
                Ok(()) => Ok(true),
                Err(_) => refuse("part of it is not mapped".into()),
            };
        }
        let (needed, right) =
            if must_write { (READABLE | WRITABLE, "writable") } else { (READABLE, "readable") };
        let (mut at, mut is_writable) = (address, true);
        while at < end {
            let Some((next, rights)) = self.mapping_at(at) else {
                return refuse(format!("nothing is mapped at {at:#x}"));
            };
            if rights & needed != needed {
                return refuse(format!("the memory at {at:#x} is not {right}"));
            }
            (at, is_writable) = (next, is_writable && rights & WRITABLE != 0);
        }
        Ok(is_writable)
    }

    /// The end and the rights of the mapping that holds an address.
    fn mapping_at(&mut self, address: u64) -> Option<(u64, u64)> {
        let file = self.file.as_mut()?;
        if self.listed.is_none() {
            let size = size_of::<Query>() as u64;
            let mut query = Query { size, query_addr: address, ..Query::default() };
            // SAFETY: The kernel writes no more than `size` bytes of the query.
            if unsafe { libc::ioctl(file.get_ref().as_raw_fd(), QUERY as _, &raw mut query) } == 0 {
                return Some((query.vma_end, query.vma_flags));
            }
        }
        let listed = self.listed.get_or_insert_default();
        while listed.last().is_none_or(|(range, _)| range.end <= address) {
            listed.push(parse(&file.split(b'\n').next()?.ok()?)?);
        }
        let (range, rights) = &listed[listed.partition_point(|(range, _)| range.end <= address)];
        range.contains(&address).then_some((range.end, *rights))
    }
}

/// A line such as `7f00-7f80 rw-p ...`. Only the file's name, which comes later, may be other than text.
fn parse(line: &[u8]) -> Option<(Range<u64>, u64)> {
    let mut words = line.split(|&byte| byte == b' ');
    let (from, to) = str::from_utf8(words.next()?).ok()?.split_once('-')?;
    let rights = match words.next()? {
        [b'r', b'w', ..] => READABLE | WRITABLE,
        [b'r', ..] => READABLE,
        _ => 0,
    };
    Some((u64::from_str_radix(from, 16).ok()?..u64::from_str_radix(to, 16).ok()?, rights))
}
