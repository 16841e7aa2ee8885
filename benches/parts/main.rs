//! Criterion benches of the engine's parts, on the main thread.
//!
//! An argument replaces them with one run: `pages` writes plans under callgrind, `idle` prints the
//! CPU time of engines with nothing to do, and `costs` what the timed simulation charges a poller.
//! benches/count-efa and benches/posting have more.

mod costs;
mod efa;
mod posting;
mod verbs;

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use spinlane::{
    Builder, Element, Engine, Idle, LocalCopy, Message, Operation, Place, Plan, Port, Receive,
    Reduce, Rights, Transport, Write,
};

const PATIENCE: Duration = Duration::from_secs(60);

/// As many as a request of 320 MiB has at 4 KiB.
const PLAN_PAGES: usize = 81_920;

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("pages") => verbs::count_pages(),
        Some("costs") => costs::measure(),
        Some(mode @ ("efa-write" | "efa-read")) => efa::count_pages(mode == "efa-write"),
        Some("idle") => idle(),
        Some("posting") => {
            let [what, posting] =
                [2, 3].map(|at| std::env::args().nth(at).expect("two more words"));
            posting::count(&what, &posting);
        }
        _ => {
            let mut criterion = Criterion::default()
                .warm_up_time(Duration::from_millis(200))
                .measurement_time(Duration::from_millis(600))
                .sample_size(20)
                .nresamples(2000)
                .configure_from_args();
            // The hand-off comes last, because it pins this thread.
            for bench in [ring, plans, reductions, verbs::bench, hand_off] {
                bench(&mut criterion);
            }
            criterion.final_summary();
        }
    }
}

fn builder() -> Builder {
    Engine::builder().ignore_environment()
}

fn host_only() -> Builder {
    builder().transport(Transport::Shm)
}

/// `count` of twice as many pages, at random.
fn shuffled(count: usize, seed: u64) -> Vec<u32> {
    let mut pages: Vec<_> = (0..2 * count as u32).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut pages);
    pages.truncate(count);
    pages
}

#[inline(always)]
fn perform(port: &mut Port, operation: impl Operation) {
    let token = port.submit(operation).unwrap();
    port.wait(token, PATIENCE).unwrap().expect("it ends").result.unwrap();
}

fn ring(criterion: &mut Criterion) {
    let engine = host_only().start().unwrap();
    let pool = engine.pool(256, 64, Place::Host).unwrap();
    criterion.bench_function("ring/take and return a slot", |b| b.iter(|| pool.take().unwrap()));
}

fn plans(criterion: &mut Criterion) {
    let [source, destination] = [1, 2].map(|seed| shuffled(PLAN_PAGES, seed));
    criterion.bench_function(&format!("plan/{PLAN_PAGES} pages"), |b| {
        b.iter(|| Plan::pages(4096, black_box(&source), &destination).unwrap());
    });
    let range = |(&from, &to): (&u32, &u32)| (u64::from(from) << 12, u64::from(to) << 12, 4096);
    criterion.bench_function(&format!("plan/{PLAN_PAGES} ranges"), |b| {
        b.iter(|| Plan::ranges(black_box(&source).iter().zip(&destination).map(range)).unwrap());
    });
}

/// On buffers that no cache holds, beside a copy of the same bytes.
fn reductions(criterion: &mut Criterion) {
    const BYTES: u64 = 128 << 20;
    let engine = host_only().start().unwrap();
    let [source, destination] = [(); 2].map(|()| engine.allocate(BYTES, Place::Host).unwrap());
    let mut group = criterion.benchmark_group("reduce");
    group.throughput(Throughput::Bytes(BYTES)).sampling_mode(criterion::SamplingMode::Flat);
    let kinds = [
        (Reduce::Sum, Element::F32),
        (Reduce::Sum, Element::F16),
        (Reduce::Sum, Element::Bf16),
        (Reduce::Max, Element::F64),
        (Reduce::Product, Element::I64),
    ];
    let reductions = kinds.map(|(reduce, element)| {
        (
            format!("{reduce} of {element}"),
            LocalCopy::reduce(&source, &destination, reduce, element),
        )
    });
    let copy = ("a copy".to_owned(), LocalCopy::new(&source, &destination));
    for (name, local) in [copy].into_iter().chain(reductions) {
        group.bench_function(format!("{name}, {BYTES} bytes"), |b| b.iter(|| local.run().unwrap()));
    }
}

/// An empty write to oneself, through a poller that spins on another core.
fn hand_off(criterion: &mut Criterion) {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let [caller, .., poller] = cores[..] else { panic!("the hand-off needs two cores") };
    let engine = host_only().set("core", &poller.id.to_string()).unwrap().idle(Idle::Spin);
    let engine = engine.start().unwrap();
    spinlane::topology::pin_current_thread(caller.id).unwrap();
    let (myself, region) = (engine.myself().unwrap(), engine.allocate(8, Place::Host).unwrap());
    let grant = myself.grant(&region, Rights::WRITE).unwrap();
    let (remote, mut port) = (myself.import(grant.descriptor()).unwrap(), engine.port(16).unwrap());
    criterion.bench_function("hand-off/submit to completion", |b| {
        b.iter(|| perform(&mut port, Write::new(region.slice(..0), &remote)));
    });
}

/// Two connected engines with the default settings, each with a receive posted.
fn idle() {
    let server = builder().listen("127.0.0.1:0").start().unwrap();
    let client = builder().start().unwrap();
    let to_server = client.connect(server.local_address().unwrap(), PATIENCE).unwrap();
    let to_client = server.accept(PATIENCE).unwrap();
    let _ports = [(&client, &to_server), (&server, &to_client)].map(|(engine, peer)| {
        let (mut port, pool) = (engine.port(4).unwrap(), engine.pool(2, 64, Place::Host).unwrap());
        perform(&mut port, Message::bytes(peer, b"hello"));
        // The first takes the greeting, and the second waits.
        for _ in 0..2 {
            port.submit(Receive::new(pool.take().unwrap()).from(peer)).unwrap();
        }
        port
    });
    let cpu_ns = || -> u64 {
        let of_thread = |task: std::fs::DirEntry| {
            let figures = std::fs::read_to_string(task.path().join("schedstat")).unwrap();
            figures.split(' ').next().unwrap().parse::<u64>().unwrap()
        };
        std::fs::read_dir("/proc/self/task").unwrap().flatten().map(of_thread).sum()
    };
    std::thread::sleep(Duration::from_millis(100));
    let (start, before_ns) = (Instant::now(), cpu_ns());
    std::thread::sleep(Duration::from_secs(2));
    let both = cpu_ns().saturating_sub(before_ns) as f64 / start.elapsed().as_nanos() as f64;
    println!(r#"{{"core_percent":{:.4}}}"#, 100.0 * both / 2.0);
}
