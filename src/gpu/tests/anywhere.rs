//! What holds with or without a GPU.

use std::ptr::null_mut;

use super::{finish, in_own_process};
use crate::error::{ErrorKind, Fault};
use crate::gpu::copier::Copier;
use crate::gpu::fake::FakeCopier;
use crate::gpu::{Device, Event, Latch, Stream, Trigger, locate};
use crate::memory::Place;
use crate::memory::batch::{Batch, Piece, Side};
use crate::sys::cuda;

#[test]
fn a_missing_gpu_is_a_typed_error_with_a_remedy() {
    const ORDINAL: u32 = 4000;
    // SAFETY: Null is the default stream, and the event is never used.
    let (stream, event) =
        unsafe { (Stream::from_raw(ORDINAL, null_mut()), Event::from_raw(ORDINAL, null_mut())) };
    let errors = [
        Device::open(ORDINAL).unwrap_err(),
        Device::open(u32::MAX).unwrap_err(),
        Device::by_uuid([7; 16]).unwrap_err(),
        cuda::write(ORDINAL, 4096, &[1]).unwrap_err(),
        cuda::read(ORDINAL, 4096, &mut [1]).unwrap_err(),
        Event::record(stream).unwrap_err(),
        event.unwrap_err(),
        Trigger::new().bump_on(stream).unwrap_err(),
        Trigger::new().address(ORDINAL).unwrap_err(),
        Latch::new().hold(stream).unwrap_err(),
        Latch::new().status_address(ORDINAL).unwrap_err(),
    ];
    let kind = if cfg!(feature = "cuda") { ErrorKind::NoDevice } else { ErrorKind::Unsupported };
    for error in errors {
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains("; "), "{error}");
    }
}

#[test]
fn host_work_never_loads_the_driver() {
    in_own_process(&[], || {
        let bytes = [0u8; 64];
        assert_eq!(locate(bytes.as_ptr() as u64, 64).unwrap(), Place::Host);
        assert_eq!(locate(u64::MAX, 2).unwrap_err().kind(), ErrorKind::InvalidInput);
        Trigger::new().bump();
        Latch::new().release(Ok(()));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
    });
}

#[test]
fn triggers_start_at_zero_and_share_nothing() {
    for _reuse in 0..2 {
        let triggers: Vec<_> = (0..3000).map(|_| Trigger::new()).collect();
        for (number, trigger) in triggers.iter().enumerate() {
            (0..number % 5).for_each(|_| trigger.clone().bump());
        }
        for (number, trigger) in triggers.iter().enumerate() {
            assert_eq!(trigger.value(), number as u64 % 5);
        }
    }
}

#[test]
fn a_latch_counts_and_keeps_its_first_fault() {
    let latch = Latch::new();
    latch.release(Ok(()));
    assert_eq!((latch.releases(), latch.status()), (1, Ok(())));
    for outcome in [Err(Fault::Revoked), Err(Fault::TimedOut), Ok(())] {
        latch.clone().release(outcome);
    }
    assert_eq!((latch.releases(), latch.status()), (4, Err(Fault::Revoked)));
    latch.clear();
    assert_eq!((latch.releases(), latch.status()), (4, Ok(())));
}

#[test]
fn the_fake_finishes_late_and_keeps_a_slot_until_then() {
    let mut copier = FakeCopier::new(3).failing_at(2);
    let mut stages: Vec<_> = std::iter::from_fn(|| copier.stage()).collect();
    let (stage, source) = (stages.pop().unwrap(), *b"abcdef");
    let pieces = [(4, 2), (0, 1)].map(|(source, len)| Piece { source, destination: 0, len });
    let (from, to) = (Side::Placed(source.as_ptr() as u64), Side::Packed(stage.span.ptr as u64));
    let staged = stage.span.ptr.cast::<[u8; 3]>();
    // SAFETY: The source and the slot outlive both launches, and this thread does the copying.
    unsafe {
        staged.write([0; 3]);
        assert_eq!(copier.copy(Batch::Ranges(&pieces), from, to), Ok(1));
        copier.unstage(stage);
        assert_eq!((copier.finished(), staged.read()), (Ok(0), [0; 3]));
        assert!(copier.stage().is_none());
        finish(&mut copier, 1).unwrap();
        assert_eq!(staged.read(), *b"efa");
        assert!(copier.stage().is_some());
        assert_eq!(copier.copy(Batch::Ranges(&pieces), from, to), Ok(2));
        assert_eq!(finish(&mut copier, 2), Err(FakeCopier::FAULT));
        assert_eq!(copier.copy(Batch::Ranges(&pieces), from, to), Err(FakeCopier::FAULT));
    }
}
