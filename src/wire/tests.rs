//! Properties of frames, slots and descriptors.

use proptest::collection::vec;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::bulk::{Head, Job, Kind, Refusal};
use super::descriptor::Descriptor;
use super::frame::{Frame, MAX_FRAME_BYTES, MAX_WHOLE_BYTES, Update, WORD_BYTES, framed_bytes};
use crate::error::ErrorKind;
use crate::memory::Rights;
use crate::memory::batch::Grid;
use crate::memory::batch::Repeat;
use crate::memory::id::Id;
use crate::memory::keys::Keyed;
use crate::testkit::properties;

/// Descriptors are stored, so every release must read these.
const VERSION_1_HEX: &str = "\
    53504c4401030302000102030405060708090a0b0c0d0e0f8877665544332211050030000000000000100000\
    000000000200100000000000000200000000000000020000007f0000cdab0000000200000000000034120000\
    76b3439b";
const VERSION_1_TEXT: &str = "spinlane:\
    U1BMRAEDAwIAAQIDBAUGBwgJCgsMDQ4PiHdmVUQzIhEFADAAAAAAAAAQAAAAAAAAAgAQAAAAAAAAAgAAAAAAAAAC\
    AAAAfwAAzasAAAACAAAAAAAANBIAAHazQ5s";

#[test]
fn a_descriptor_of_version_1_reads_as_it_always_has() {
    let descriptor = Descriptor {
        issuer: std::array::from_fn(|at| at as u8),
        connection: 0x1122_3344_5566_7788,
        grant: Id(0x30_0005),
        len: 4096,
        rights: Rights::READ | Rights::WRITE,
        on_gpu: true,
        exportable: true,
        site: 0,
        region: Id(0x10_0002),
        offset: 512,
        keys: vec![
            Keyed { address: 0x7f00_0000_0200, key: 0xabcd },
            Keyed { address: 0x200, key: 0x1234 },
        ],
    };
    let byte = |at| u8::from_str_radix(&VERSION_1_HEX[at..at + 2], 16).unwrap();
    let mut bytes: Vec<u8> = (0..VERSION_1_HEX.len()).step_by(2).map(byte).collect();
    assert_eq!(Descriptor::from_bytes(&bytes).unwrap(), descriptor);
    assert_eq!(VERSION_1_TEXT.parse::<Descriptor>().unwrap(), descriptor);
    assert_eq!((&descriptor.to_bytes(), &*descriptor.to_string()), (&bytes, VERSION_1_TEXT));
    bytes[4] = 2;
    assert!(Descriptor::from_bytes(&bytes).unwrap_err().to_string().contains("upgrade spinlane"));
}

/// Of every magnitude.
fn numbers() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..=64u32).prop_map(|(number, by)| number.unbounded_shr(by))
}

fn descriptors() -> impl Strategy<Value = Descriptor> {
    let keys = vec(any::<(u64, u32)>().prop_map(|(address, key)| Keyed { address, key }), 0..10);
    (any::<([u8; 16], [u64; 5], u8, [bool; 2])>(), keys).prop_map(
        |(
            (issuer, [connection, grant, region, len, offset], rights, [on_gpu, exportable]),
            keys,
        )| {
            Descriptor {
                issuer,
                connection,
                grant: Id(grant),
                len,
                rights: Rights::from_bits_truncate(rights),
                on_gpu,
                exportable,
                site: rights >> 2,
                region: Id(region),
                offset: offset.min(u64::MAX - len),
                keys,
            }
        },
    )
}

fn frames() -> impl Strategy<Value = Frame> {
    let (count, id) = (|| 1..1u64 << 56, || any::<u64>().prop_map(Id));
    let update = |(grant, offset, operand, expected)| Update { grant, offset, operand, expected };
    prop_oneof![
        (0..=MAX_WHOLE_BYTES).prop_map(Frame::Whole),
        count().prop_map(Frame::Begin),
        (1..=MAX_FRAME_BYTES - WORD_BYTES).prop_map(Frame::Chunk),
        Just(Frame::Abandon),
        any::<u32>().prop_map(Frame::Credit),
        (any::<u32>(), id()).prop_map(|(number, grant)| Frame::Signal(number, grant)),
        (id(), any::<u64>(), any::<u64>(), any::<Option<u64>>())
            .prop_map(move |parts| Frame::Atomic(update(parts))),
        (0..8u64, any::<u64>())
            .prop_map(|(code, word)| Frame::Answer(Refusal::decode(code).map_or(Ok(word), Err))),
        id().prop_map(Frame::Revoke),
        count().prop_map(Frame::Drain),
        count().prop_map(Frame::Confirm),
        any::<u32>().prop_map(Frame::Open),
        count().prop_map(Frame::Resume),
    ]
}

proptest! {
    #![proptest_config(properties())]

    #[test]
    fn a_descriptor_reads_back_in_every_form(descriptor in descriptors()) {
        let (json, compact) = (serde_json::to_string(&descriptor)?, postcard::to_stdvec(&descriptor)?);
        let forms = [
            Descriptor::from_bytes(&descriptor.to_bytes())?,
            format!(" {descriptor}\r\n").parse()?,
            serde_json::from_str(&json)?,
            postcard::from_bytes(&compact)?,
        ];
        prop_assert!(forms.iter().all(|read| *read == descriptor));
    }

    #[test]
    fn a_damaged_descriptor_is_refused(
        descriptor in descriptors(),
        at in any::<prop::sample::Index>(),
        bit in 0..8u32,
    ) {
        let bytes = descriptor.to_bytes();
        let (at, mut changed) = (at.index(bytes.len()), bytes.clone());
        changed[at] ^= 1u8 << bit;
        for damaged in [&changed[..], &bytes[..at], &[&bytes[..], &[0]].concat()] {
            prop_assert_eq!(Descriptor::from_bytes(damaged).unwrap_err().kind(), ErrorKind::BadDescriptor);
        }
    }

    #[test]
    fn a_frame_reads_back_from_all_of_its_words_and_no_fewer(frame in frames()) {
        let words = frame.encode();
        let mut stream = words.iter().copied().chain([7]);
        prop_assert_eq!((Frame::decode(|| stream.next()), stream.next()), (Some(frame), Some(7)));
        let mut short = words[..words.len() - 1].iter().copied();
        prop_assert_eq!(Frame::decode(|| short.next()), None);
    }

    #[test]
    fn any_frame_that_is_read_keeps_to_the_limits(kind in 0..16u64, value in numbers(), rest in any::<[u64; 4]>()) {
        let mut words = [value << 8 | kind].into_iter().chain(rest);
        if let Some(frame) = Frame::decode(|| words.next()) {
            prop_assert!(framed_bytes(frame.payload_bytes()) <= MAX_FRAME_BYTES);
            let mut again = frame.encode().into_iter();
            prop_assert_eq!(Frame::decode(|| again.next()), Some(frame));
        }
    }

    #[test]
    fn a_head_is_read_exactly_when_its_kind_and_flags_are_valid(
        kind in 0..13u8,
        flags in [0..3u8, 0..3, 0..3],
        rest in any::<[u8; 8]>(),
        staging in 0..6u32,
    ) {
        let bytes = [&[kind][..], &flags, &rest, &staging.to_le_bytes()].concat();
        let is_valid = (1..=Kind::RendezvousPart as u8).contains(&kind) && staging < 4 && flags.iter().all(|&flag| flag < 2);
        let read = Head::decode(&bytes).map(|head| head.as_bytes().to_vec());
        prop_assert_eq!(read, is_valid.then_some(bytes));
    }

    #[test]
    fn a_job_gives_a_batch_exactly_when_nothing_is_empty_or_overflows(
        [source, destination, source_stride, destination_stride, len] in [(); 5].map(|()| numbers()),
        index in vec(numbers(), 0..10),
        (count, ranges) in (0..5u32, any::<bool>()),
    ) {
        let grid = Grid { source, destination, source_stride, destination_stride, len };
        let job = Job { grant: Id(1), offset: 0, region: Id(1), region_offset: 0, stripe: 0, grid, repeat: Repeat::NONE };
        let page = |start: u64, page: u64, stride: u64| u128::from(start) + u128::from(page) * u128::from(stride);
        let piece = |entry: &[u64]| match *entry {
            [pair] => [
                page(source, pair & 0xffff_ffff, source_stride),
                page(destination, pair >> 32, destination_stride),
                len.into(),
            ],
            _ => [0, 1, 2].map(|at| u128::from(entry[at])),
        };
        let entries = index.chunks_exact(if ranges { 3 } else { 1 });
        let pieces: Vec<_> = entries.take(count as usize).map(piece).collect();
        let end = |side: usize| pieces.iter().map(|piece| piece[side] + piece[2]).max().unwrap_or(0);
        let reach = [end(0), end(1), pieces.iter().map(|piece| piece[2]).sum()];
        let is_valid = count > 0
            && pieces.len() == count as usize
            && pieces.iter().all(|piece| piece[2] > 0)
            && reach.iter().all(|&end| end <= u64::MAX.into());
        let found = job.batch(&Head { ranges, ..Head::new(Kind::Put, count) }, &index);
        let found = found.map(|(_, reach)| [reach.source, reach.destination, reach.bytes].map(u128::from));
        prop_assert_eq!(found, is_valid.then_some(reach));
    }
}
