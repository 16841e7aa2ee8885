//! Finding, allocating and sharing GPU memory.

use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::process::Stdio;

use super::{child, finish, gpu, is_child, random_bytes};
use crate::error::ErrorKind;
use crate::gpu::testkit::{self, Allocator};
use crate::gpu::{Device, IpcExport, Latch, Trigger, locate};
use crate::memory::Place;
use crate::memory::batch::{Batch, Piece, Side};
use crate::sys::cuda::{self, Current};

const BYTES: u64 = 9 << 20;

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_is_listed_and_found_by_its_uuid() {
    let (device, _turn) = gpu();
    let info = &cuda::devices().unwrap()[0];
    assert!(!info.name.is_empty() && info.memory_bytes > 0);
    assert_eq!((info.pci_address.len(), info.uuid.len()), (12, 40));
    assert_eq!(Device::by_uuid(device.uuid()).unwrap().ordinal(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_pointer_is_located_and_bounded() {
    let (_device, _turn) = gpu();
    for allocator in Allocator::ALL {
        let address = allocator.allocate(BYTES as usize).unwrap();
        for (offset, len) in [(0, BYTES), (BYTES - 1, 1), (5, 0)] {
            assert_eq!(locate(address + offset, len).unwrap(), Place::Gpu(0), "{allocator:?}");
        }
        let beyond = match allocator {
            Allocator::Middle | Allocator::Mapped | Allocator::Exportable => BYTES + (2 << 20),
            Allocator::Pooled | Allocator::Managed => BYTES + 1,
        };
        let error = locate(address, beyond).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{allocator:?}: {error}");
        let bytes = random_bytes(BYTES as usize, 1);
        cuda::write(0, address, &bytes).unwrap();
        assert!(testkit::read(address, bytes.len()).unwrap() == bytes, "{allocator:?}");
    }
    let (pinned, mut plain) = (testkit::allocate_pinned(64).unwrap(), [0; 64]);
    assert_eq!(locate(pinned, 64).unwrap(), Place::Host);
    assert_eq!(locate(plain.as_ptr() as u64, 64).unwrap(), Place::Host);
    assert!(cuda::read(0, 4096, &mut plain).is_err());
}

#[test]
#[ignore = "needs a GPU"]
fn allocations_are_zeroed_and_leave_the_thread_as_it_was() {
    let (device, _turn) = gpu();
    for len in [0, 1, 5000, 5000, BYTES, BYTES] {
        let memory = device.allocate(len).unwrap();
        assert!(
            testkit::read(memory.address(), len as usize).unwrap().iter().all(|&byte| byte == 0)
        );
        cuda::write(0, memory.address(), &vec![1; len as usize]).unwrap();
        device.set_sync_memops(memory.address()).unwrap();
    }
    for len in [1 << 50, u64::MAX] {
        assert_eq!(device.allocate(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert_eq!(Current::is_set(), Ok(false));
}

#[test]
#[ignore = "needs a GPU"]
fn dma_bufs_cover_whole_pages_around_the_range() {
    let (device, _turn) = gpu();
    let small = [(); 2].map(|()| device.allocate(100).unwrap());
    let large = [Allocator::Middle, Allocator::Mapped]
        .map(|allocator| allocator.allocate(BYTES as usize).unwrap());
    let ranges = small.iter().map(|memory| (memory.address(), 100));
    for (address, len) in ranges.chain(large.map(|address| (address + 1, BYTES - 2))) {
        let exported = device.dma_buf(address, len).unwrap();
        assert_eq!(exported.offset, address % cuda::host_page_bytes());
        let pages = (exported.offset + len).next_multiple_of(cuda::host_page_bytes());
        assert_eq!(std::fs::File::from(exported.fd).seek(SeekFrom::End(0)).unwrap(), pages);
    }
    let error = device.dma_buf(Allocator::Managed.allocate(64).unwrap(), 64).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let error = device.dma_buf(small.as_ptr() as u64, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
#[ignore = "needs a GPU"]
fn memory_with_no_ipc_handle_says_why() {
    let (device, _turn) = gpu();
    for (allocator, why) in [
        (Allocator::Mapped, "cuMemMap"),
        (Allocator::Pooled, "pool"),
        (Allocator::Managed, "Managed"),
    ] {
        let error = device.export_ipc(allocator.allocate(64).unwrap(), 64).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(why),
            "{error}"
        );
    }
}

/// Exports two ranges of one allocation and two small allocations, and waits to be killed.
fn export(device: &Device) {
    let large = Allocator::Middle.allocate(BYTES as usize).unwrap();
    let small = [(); 2].map(|()| device.allocate(100).unwrap());
    let ranges = [
        (large + 1, 999),
        (large + 1000, BYTES - 1000),
        (small[0].address(), 100),
        (small[1].address() + 7, 9),
    ];
    let exports = ranges.map(|(address, len)| {
        cuda::write(0, address, &random_bytes(len as usize, len)).unwrap();
        device.export_ipc(address, len).unwrap()
    });
    println!("\n{}", serde_json::to_string(&exports).unwrap());
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn another_process_is_read_by_ipc_even_as_it_dies() {
    let (device, _turn) = gpu();
    if is_child() {
        return export(&device);
    }
    let mut exporter = child().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(exporter.stdout.as_mut().unwrap()).lines();
    let exports: Vec<IpcExport> =
        lines.find_map(|line| serde_json::from_str(&line.unwrap()).ok()).unwrap();
    let (mut copier, ours) = (device.copier().unwrap(), device.allocate(BYTES).unwrap());
    let mut check = |address, len, rounds, midway: &mut dyn FnMut()| {
        let batch = Batch::single(Piece { source: address, destination: ours.address(), len });
        for round in 0..rounds {
            assert!(copier.has_room(8));
            // SAFETY: The import and the allocation outlive the launch.
            let ticket = unsafe { copier.copy(batch, Side::Placed(0), Side::Placed(0)) };
            if round == 0 {
                midway();
            }
            finish(&mut *copier, ticket.unwrap()).unwrap();
        }
        assert!(
            testkit::read(ours.address(), len as usize).unwrap() == random_bytes(len as usize, len)
        );
    };
    let mut imports: Vec<_> =
        exports.iter().map(|export| device.import_ipc(export).unwrap()).collect();
    for (import, export) in imports.iter().zip(&exports) {
        check(import.address(export), export.len, 1, &mut || ());
    }
    for (which, offset, len) in [(0, 0, 2 * BYTES), (0, u64::MAX, 2), (3, 4 << 20, 1)] {
        let mut wrong = exports[which].clone();
        (wrong.offset, wrong.len) = (offset, len);
        assert_eq!(device.import_ipc(&wrong).unwrap_err().kind(), ErrorKind::BadDescriptor);
    }
    let blank: IpcExport = postcard::from_bytes(&[0; 64]).unwrap();
    assert!(device.import_ipc(&blank).is_err());
    assert!(device.import_ipc(&device.export_ipc(ours.address(), 1).unwrap()).is_err());

    drop(imports.remove(0));
    check(imports[0].address(&exports[1]), exports[1].len, 20_000, &mut || {
        exporter.kill().unwrap()
    });
    exporter.wait().unwrap();
    check(imports[0].address(&exports[1]), exports[1].len, 1, &mut || ());
    drop(imports);
    assert!(device.import_ipc(&exports[0]).is_err());
    device.allocate(1).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_gets_errors_and_frees_nothing() {
    let (device, _turn) = gpu();
    let (memory, copier) = (device.allocate(64).unwrap(), device.copier().unwrap());
    let (address, trigger, latch) = (memory.address(), Trigger::new(), Latch::new());
    trigger.address(0).unwrap();
    cuda::write(0, address, &[9]).unwrap();
    let mut handles = Some((memory, copier, trigger.clone(), latch));
    assert!(cuda::holds_in_forked_child(|| {
        drop(handles.take());
        trigger.bump();
        Device::open(0).is_err_and(|error| error.kind() == ErrorKind::Closed)
    }));
    assert_eq!((testkit::read(address, 1).unwrap(), trigger.value()), (vec![9], 0));
    trigger.bump_on(testkit::stream().unwrap()).unwrap();
    super::eventually(|| trigger.value() == 1);
}
