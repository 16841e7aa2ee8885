use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::testkit::properties;

fn budgets() -> impl Strategy<Value = Budget> {
    let least = 2 * MIN_TAIL_BYTES + size_of::<[u32; 2]>() as u64;
    let bytes = prop_oneof![least..least + 16, least..20_000, Just(128 << 20)];
    (bytes, least as usize..2000, any::<bool>()).prop_map(|(bytes, index_bytes, shared)| Budget {
        bytes,
        index_bytes,
        shared,
    })
}

/// A plan of pages, and its pieces by layer.
fn paged() -> impl Strategy<Value = (Plan, Vec<Vec<Piece>>)> {
    let len = prop_oneof![0..20u64, 100..5000u64];
    let pairs = vec((0..50u32, 0..50u32), 0..100);
    (len, [0..3u64, 0..3], 0..5u32, [0..1u64 << 40, 0..1 << 40], pairs).prop_map(
        |(len, gaps, layers, [from, to], pairs)| {
            let (sources, destinations): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            let pages = Pages::new(len).strides(len + gaps[0], len + gaps[1]);
            let plan = pages.layers(layers, from, to).plan(&sources, &destinations).unwrap();
            let layer = |layer: u64| {
                let piece = |&(source, destination): &(u32, u32)| Piece {
                    source: layer * from + u64::from(source) * (len + gaps[0]),
                    destination: layer * to + u64::from(destination) * (len + gaps[1]),
                    len,
                };
                pairs.iter().map(piece).collect()
            };
            (plan, (0..layers.into()).map(layer).collect())
        },
    )
}

/// A plan of ranges, some of which are neighbours, and its pieces as one layer.
fn ranged() -> impl Strategy<Value = (Plan, Vec<Vec<Piece>>)> {
    let starts = proptest::option::of((0..1u64 << 40, 0..1u64 << 40));
    vec((starts, prop_oneof![0..20u64, 0..9000u64]), 0..100).prop_map(|ranges| {
        let mut end = (0, 0);
        let piece = |(starts, len): (Option<_>, u64)| {
            let (source, destination) = starts.unwrap_or(end);
            end = (source + len, destination + len);
            Piece { source, destination, len }
        };
        let pieces: Vec<_> = ranges.into_iter().map(piece).collect();
        let plan = Plan::ranges(pieces.iter().map(|p| (p.source, p.destination, p.len)));
        (plan.unwrap(), vec![pieces])
    })
}

/// Two lists move the same bytes in the same order exactly if this makes them equal.
fn merged(pieces: impl IntoIterator<Item = Piece>) -> Vec<Piece> {
    let mut runs = Vec::<Piece>::new();
    for piece in pieces.into_iter().filter(|piece| piece.len > 0) {
        let follows = |last: &&mut Piece| {
            (last.source + last.len, last.destination + last.len)
                == (piece.source, piece.destination)
        };
        match runs.last_mut().filter(follows) {
            Some(last) => last.len += piece.len,
            None => runs.push(piece),
        }
    }
    runs
}

proptest! {
    #![proptest_config(properties())]

    #[test]
    fn batches_cover_every_byte_once_within_budgets_that_change(
        (plan, layers) in prop_oneof![paged(), ranged()],
        budgets in vec(budgets(), 1..4),
    ) {
        let (mut cursor, mut left, mut cut) = (Cursor::default(), plan.bytes(), Vec::new());
        for &budget in budgets.iter().cycle() {
            if left == 0 {
                break;
            }
            let batch = plan.0.cut(&mut cursor, budget);
            let reach = batch.reach().expect("a batch has no empty piece");
            let shared_bytes = if budget.shared { batch.index().len() as u64 } else { 0 };
            prop_assert!(reach.bytes + shared_bytes <= budget.bytes);
            prop_assert!(batch.index().len() <= budget.index_bytes);
            prop_assert!(reach.source <= plan.0.reach.source);
            prop_assert!(reach.destination <= plan.0.reach.destination);
            let shortest = plan.0.shortest_bytes.min(MIN_TAIL_BYTES);
            prop_assert!(batch.pieces().all(|piece| piece.len >= shortest));
            left -= reach.bytes;
            cut.extend(batch.pieces());
        }
        prop_assert_eq!(merged(cut), merged(layers.concat()));
    }

    #[test]
    fn a_plan_reaches_exactly_as_far_as_its_pieces((plan, layers) in prop_oneof![paged(), ranged()]) {
        let reach = merged(layers.concat()).into_iter().try_fold(Reach::default(), Reach::with);
        prop_assert_eq!(Some(plan.0.reach), reach);
    }

    #[test]
    fn some_layers_are_just_their_pieces(
        (plan, layers) in prop_oneof![paged(), ranged()],
        (start, end) in (0..6u32, 0..6u32),
        budget in budgets(),
    ) {
        match (plan.layers(start..end), layers.get(start as usize..end as usize)) {
            (Ok(part), Some(layers)) => {
                let pieces = part.0.batches(budget).flat_map(Batch::pieces);
                prop_assert_eq!(merged(pieces), merged(layers.concat()));
            }
            (part, layers) => prop_assert!(part.is_err() && layers.is_none()),
        }
    }

    #[test]
    fn a_plan_is_refused_exactly_when_it_passes_the_limit(
        [len, stride, layer_stride] in [(); 3].map(|()| (1..=u64::MAX, 0..64u32).prop_map(|(x, by)| (x >> by).max(1))),
        [page, layers] in [(); 2].map(|()| (1..=u32::MAX, 0..32u32).prop_map(|(x, by)| (x >> by).max(1))),
    ) {
        let times = |count: u32, bytes: u64| u128::from(count) * u128::from(bytes);
        let end = times(page, stride) + times(layers - 1, layer_stride) + u128::from(len);
        let fits = end.max(2 * times(layers, len)) <= MAX_BYTES.into();
        let pages = Pages::new(len).strides(stride, 0).layers(layers, layer_stride, 0);
        prop_assert_eq!(pages.plan(&[0, page], &[0, 0]).is_ok(), fits);
        let fits = u128::from(stride.max(layer_stride)) + u128::from(len) <= MAX_BYTES.into();
        prop_assert_eq!(Plan::ranges([(stride, layer_stride, len)]).is_ok(), fits);
    }
}

#[test]
fn too_many_pieces_and_uneven_lists_are_refused_at_once() {
    let endless = Plan::ranges(std::iter::repeat((0, 0, 1)));
    assert_eq!(endless.unwrap_err().kind(), ErrorKind::Limit);
    let pages = vec![0; MAX_LISTED + 1];
    assert_eq!(Plan::pages(1, &pages, &pages).unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(Plan::pages(1, &[0], &[]).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_long_plan_knows_its_runs_and_its_reach() {
    let source: Vec<_> = (0..3 * super::CHUNK_PAGES as u32 + 5).collect();
    let (count, chunk) = (source.len(), super::CHUNK_PAGES);
    assert_eq!(Plan::pages(1, &source, &source).unwrap().0.runs(), 1);
    for at in [1, chunk - 1, chunk, chunk + 1, 3 * chunk, count - 2] {
        let mut destination = source.clone();
        destination[at] = 9999;
        let Plan(shape) = Plan::pages(1, &source, &destination).unwrap();
        assert_eq!(shape.runs(), 3);
        assert_eq!((shape.reach.source, shape.reach.destination), (count as u64, 10_000));
    }
}
