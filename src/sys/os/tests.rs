use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::fs::{self, MemfdFlags};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::event::{Epoll, EventFd};
use super::maps::Maps;
use super::memory::Mapping;
use super::*;
use crate::error::ErrorKind;

fn put(mapping: &Mapping, offset: usize, byte: u8) {
    // SAFETY: `skip` and `first` check the bounds, and the tests write only their own mappings.
    unsafe { mapping.span().skip(offset).first(1).ptr.write_volatile(byte) }
}

fn get(mapping: &Mapping, offset: usize) -> u8 {
    // SAFETY: `skip` and `first` check the bounds.
    unsafe { mapping.span().skip(offset).first(1).ptr.read_volatile() }
}

#[test]
fn large_mappings_are_aligned_and_keep_their_bytes_when_populated() {
    let len = (5 << 20) + 3;
    for mapping in [Mapping::anonymous(len).unwrap(), Mapping::shared("test", len).unwrap().0] {
        assert_eq!((mapping.span().ptr as usize % (2 << 20), mapping.span().len), (0, len));
        put(&mapping, 0, 7);
        put(&mapping, 3 << 20, 8);
        mapping.populate().unwrap();
        assert_eq!([0, 3 << 20, len - 1].map(|offset| get(&mapping, offset)), [7, 8, 0]);
    }
    assert_eq!(Mapping::anonymous(0).unwrap().span().len, 0);
}

#[test]
fn a_peer_reads_shared_memory_and_cannot_change_it() {
    let (own, fd) = Mapping::shared("test", 10_000).unwrap();
    let peer = Mapping::peer(&fd, 10_000).unwrap();
    peer.populate().unwrap();
    put(&own, 9_999, 42);
    assert_eq!(get(&peer, 9_999), 42);

    assert!(fs::ftruncate(&fd, 0).is_err());
    assert!(rustix::io::write(&fd, b"x").is_err());
    // SAFETY: Neither call replaces a mapping or takes a right away.
    unsafe {
        let (rights, anywhere) = (ProtFlags::WRITE, std::ptr::null_mut());
        assert!(mm::mmap(anywhere, 4096, rights, MapFlags::SHARED, &fd, 0).is_err());
        let rights = MprotectFlags::READ | MprotectFlags::WRITE;
        assert!(mm::mprotect(peer.span().ptr.cast(), 4096, rights).is_err());
    }
}

#[test]
fn memory_that_could_raise_sigbus_is_refused() {
    let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&unsealed, 1 << 20).unwrap();
    let short = Mapping::shared("test", 4096).unwrap().1;
    let socket = OwnedFd::from(UnixStream::pair().unwrap().0);
    for fd in [unsealed, short, socket] {
        assert_eq!(Mapping::peer(fd, 1 << 20).unwrap_err().kind(), ErrorKind::BadDescriptor);
    }
}

#[test]
fn sizes_beyond_the_machine_are_out_of_memory() {
    for len in [1 << 46, usize::MAX] {
        assert_eq!(Mapping::anonymous(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(Mapping::shared("test", len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_peers_memory_with_more_holes_than_the_machine_could_fill_is_refused() {
    use rustix::fs::{self, MemfdFlags, SealFlags};
    let sparse = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&sparse, 1 << 45).unwrap();
    fs::fcntl_add_seals(&sparse, SealFlags::SHRINK | SealFlags::FUTURE_WRITE).unwrap();
    assert_eq!(Mapping::peer(sparse, 1 << 45).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn ranges_are_checked_for_holes_and_rights() {
    let page = rustix::param::page_size();
    let mapping = Mapping::anonymous(3 * page).unwrap();
    let last = mapping.span().skip(2 * page);
    // SAFETY: Nothing uses the page.
    unsafe { mm::mprotect(last.ptr.cast(), page, MprotectFlags::READ) }.unwrap();
    let (address, page) = (mapping.span().ptr as u64, page as u64);
    for mut maps in [Maps::open(), Maps::listing()] {
        assert!(maps.check((address + 1, 2 * page - 1), true).unwrap());
        assert!(maps.check((address, page), false).unwrap());
        assert!(!maps.check((address, 3 * page), false).unwrap());
        assert!(maps.check((0, 0), true).unwrap());
        let mut refusal = |range, must_write| maps.check(range, must_write).unwrap_err();
        assert!(refusal((address + 1, 2 * page), true).to_string().contains("not writable"));
        assert!(refusal((8, 8), false).to_string().contains("nothing is mapped"));
        assert!(refusal((u64::MAX - 8, 8), false).to_string().contains("nothing is mapped"));
        assert_eq!(refusal((u64::MAX, 2), false).kind(), ErrorKind::InvalidInput);
        assert!(maps.check((address, 1), true).unwrap());
    }
}

#[test]
fn a_forked_child_has_no_shared_mapping_and_unmaps_nothing() {
    let (mapping, _fd) = Mapping::shared("test", 4096).unwrap();
    let (parent, address) = (fork::generation(), mapping.span().ptr);
    // SAFETY: The child makes only system calls, and the page that it writes is its own.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
            let vacant = mm::mmap_anonymous(address.cast(), 4096, ProtFlags::WRITE, flags).is_ok();
            drop(mapping);
            address.write_volatile(1);
            libc::_exit(i32::from(!vacant || fork::generation() == parent));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    assert_eq!((fork::generation(), get(&mapping, 0)), (parent, 0));
}

#[test]
fn epoll_reports_each_ring_once() {
    let (epoll, bell) = (Epoll::new().unwrap(), EventFd::new().unwrap());
    epoll.add(&bell, u64::MAX - 1, false).unwrap();
    let keys = |timeout| {
        let mut keys = Vec::new();
        epoll.wait(timeout, |key| keys.push(key));
        keys
    };
    let short = Some(Duration::from_micros(50));
    for timeout in [None, short, Some(Duration::ZERO), Some(Duration::MAX)] {
        bell.ring();
        assert_eq!(keys(timeout), [u64::MAX - 1]);
        assert!(keys(short).is_empty());
        bell.clear();
    }
    epoll.remove(&bell);
    bell.ring();
    assert!(keys(short).is_empty());
}

#[test]
fn a_futex_sleeper_is_woken() {
    let word = AtomicU32::new(0);
    futex::wait(&word, 1, None);
    futex::wait(&word, 0, Some(Duration::from_micros(10)));
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| {
            while word.load(Ordering::SeqCst) == 0 {
                futex::wait(&word, 0, Some(Duration::MAX));
            }
            word.load(Ordering::SeqCst)
        });
        word.store(5, Ordering::SeqCst);
        futex::wake(&word);
        assert_eq!(sleeper.join().unwrap(), 5);
    });
}

#[test]
fn descriptors_cross_a_unix_socket() {
    let (near, far) = UnixStream::pair().unwrap();
    let (own, fd) = Mapping::shared("test", 1).unwrap();
    put(&own, 0, 9);
    assert!(unix::send(&near, b"", &[fd.as_fd()]).is_err());
    assert_eq!(unix::send(&near, b"hello", &[fd.as_fd(), fd.as_fd()]).unwrap(), 5);
    let (mut bytes, mut fds) = ([0; 8], Vec::new());
    assert_eq!(unix::receive(&far, &mut bytes, &mut fds).unwrap(), 5);
    let fds = fds.pop().unwrap();
    assert_eq!((&bytes[..5], fds.len()), (&b"hello"[..], 2));
    assert_eq!(rustix::io::fcntl_getfd(&fds[1]).unwrap(), rustix::io::FdFlags::CLOEXEC);
    assert_eq!(get(&Mapping::peer(&fds[1], 1).unwrap(), 0), 9);
    assert_eq!(unix::peer_uid(&far).unwrap(), unix::own_uid());
}

#[test]
fn clocks_identity_and_randomness() {
    assert!(clock::coarse_ns() <= clock::precise_ns());
    assert_eq!(Some(host_id()), boot_id());
    let mut bytes = [[0; 32]; 2];
    bytes.iter_mut().for_each(|bytes| random::fill(bytes).unwrap());
    assert_ne!(bytes[0], bytes[1]);
}
