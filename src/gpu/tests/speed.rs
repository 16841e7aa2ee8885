//! Prints each kernel's speed as a share of a contiguous copy by the driver in the same run.
//!
//! Each figure is the median of 15 runs, from the first call until the host sees the end. Run it
//! optimised: `cargo test --release --lib kernel_speeds -- --ignored --nocapture`.

use std::time::Instant;

use super::copy_on_gpu::{dense, shuffled_pairs};
use super::{gpu, random_bytes};
use crate::gpu::copier::{Copier, MAX_INDEX_BYTES, STAGE_BYTES};
use crate::gpu::testkit::{self, with_gpu};
use crate::memory::batch::{Batch, Piece, Side};
use crate::reduce::{Element, Reduce};
use crate::sys::cuda;

const BYTES: u64 = 320 << 20;

fn median_us(mut run: impl FnMut()) -> f64 {
    let mut times = [(); 15].map(|()| {
        let start = Instant::now();
        run();
        start.elapsed()
    });
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn contiguous_us(from: u64, to: u64) -> f64 {
    let stream = testkit::stream().unwrap();
    median_us(|| {
        // SAFETY: Both allocations outlive the wait.
        with_gpu("copy", |cuda| unsafe { cuda.copy(stream.raw, from, to, BYTES as usize) })
            .unwrap();
        testkit::synchronize(stream).unwrap();
    })
}

fn batches_us(copier: &mut dyn Copier, batches: &[Batch<'_>], from: Side, to: Side) -> f64 {
    median_us(|| {
        let mut ticket = 0;
        for &batch in batches {
            while !copier.has_room(batch.index().len()) {}
            // A driver keeps only its scatters in order.
            // SAFETY: The pieces are within allocations that outlive the wait.
            ticket = unsafe {
                match from {
                    Side::Placed(_) | Side::Exported(..) => copier.copy_unordered(batch, from, to),
                    Side::Packed(_) => copier.copy(batch, from, to),
                }
            }
            .unwrap();
        }
        while copier.finished().unwrap() < ticket {}
    })
}

fn report(what: std::fmt::Arguments<'_>, us: f64, floor_us: f64) {
    let (gb_per_s, share) = (BYTES as f64 / us / 1e3, 100.0 * floor_us / us);
    println!("{:44} {us:7.0} us {gb_per_s:7.1} GB/s {share:4.0}%", what.to_string());
}

#[test]
#[ignore = "needs a GPU"]
fn kernel_speeds_on_gpu() {
    let (device, _turn) = gpu();
    let copier = &mut *device.copier().unwrap();
    let memory = [(); 2].map(|()| device.allocate(BYTES + 16).unwrap());
    let [from, to] = memory.each_ref().map(|memory| memory.address());
    let (pinned, bytes) =
        (testkit::allocate_pinned(BYTES as usize).unwrap(), random_bytes(BYTES as usize, 1));
    cuda::write(0, from, &bytes).unwrap();

    let recalls = std::sync::Arc::new(crate::memory::recall::tests::table().1);
    let _pinned = device.pin_recalls(&recalls).unwrap();
    let routes = [
        (
            "from an exporter",
            (from, to),
            Side::Exported(from, recalls.of_stripe(1, 0)),
            Side::Placed(to),
        ),
        ("device to device", (from, to), Side::Placed(from), Side::Placed(to)),
        ("gather to host", (from, pinned), Side::Placed(from), Side::Packed(pinned)),
        ("scatter from host", (pinned, to), Side::Packed(pinned), Side::Placed(to)),
    ];
    for (route, ends, from, to) in routes {
        let floor_us = contiguous_us(ends.0, ends.1);
        report(format_args!("{route}, driver"), floor_us, floor_us);
        let mut measure = |what: &str, batches: Vec<Batch<'_>>| {
            report(
                format_args!("{route}, {what}"),
                batches_us(copier, &batches, from, to),
                floor_us,
            );
        };
        for len in [256, 4096, 4099, 32 << 10] {
            let pairs = shuffled_pairs((BYTES / len) as usize);
            let pages =
                |count| pairs.chunks(count).map(|pairs| Batch::Pages(dense(len), pairs)).collect();
            measure(&format!("{len} B pages"), pages(MAX_INDEX_BYTES / 8));
            if len == 4096 {
                measure("those a slot at a time", pages(STAGE_BYTES / 4096));
                let pieces: Vec<_> = pairs.iter().map(|&pair| dense(len).piece(pair)).collect();
                let ranges = pieces.chunks(MAX_INDEX_BYTES / size_of::<Piece>());
                measure("those as ranges", ranges.map(Batch::Ranges).collect());
            }
        }
    }

    let whole = [Batch::single(Piece { source: 0, destination: 0, len: BYTES })];
    let floor_us = contiguous_us(from, to);
    cuda::write(0, to, &vec![0; BYTES as usize]).unwrap();
    report(
        format_args!("one piece"),
        batches_us(copier, &whole, Side::Placed(from), Side::Placed(to)),
        floor_us,
    );
    assert!(testkit::read(to, bytes.len()).unwrap() == bytes);
    let page = [Batch::single(Piece { source: 0, destination: 0, len: 4096 })];
    println!("one page: {:.1} us", batches_us(copier, &page, Side::Placed(from), Side::Placed(to)));

    // A reduction makes three passes over memory where a copy makes two.
    for &element in Element::ALL {
        let shares = Reduce::ALL.iter().map(|&reduce| {
            let us = median_us(|| {
                // SAFETY: Both allocations outlive the wait.
                let ticket = unsafe { copier.reduce((reduce, element), from, to, BYTES) }.unwrap();
                while copier.finished().unwrap() < ticket {}
            });
            format!("{reduce} {:.0}%", 150.0 * floor_us / us)
        });
        println!("{element}: {}", shares.collect::<Vec<_>>().join(", "));
    }
}
