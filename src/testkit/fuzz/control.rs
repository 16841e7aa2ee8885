//! What arrives on sockets: the handshake, control messages with their addresses, and TCP's slots.

use super::Input;
use crate::config::VerbsSettings;
use crate::control;
use crate::sys::verbs::fake::{FakeFabric, FakeSpec};
use crate::transport::{self, Endpoint, tcp};
use crate::wire::control::Seal;
use crate::wire::handshake::{
    DialStep, Dialler, Frame, Gate, Listener, Parsed, Policy, Purpose, Trust,
};

const TRUSTS: [Trust; 3] = [Trust::Secret([1; 32]), Trust::SameUser, Trust::Anyone];

/// The first byte chooses the parser.
pub(super) fn read(input: &[u8]) {
    let mut input = Input(input);
    let choice = input.byte();
    let trust = TRUSTS[usize::from(choice / 5) % TRUSTS.len()];
    match choice % 5 {
        0 => listen(trust, input.0),
        1 => dial(trust, input.0),
        2 => assert!(!matches!(Seal::new(&[1; 32]).open::<()>(input.0), Ok(Some(_))), "a forgery"),
        3 => {
            if let Some(address) = control::testkit::read_body(input.0) {
                endpoints().for_each(|endpoint| drop(endpoint.connect(&address)));
            }
        }
        _ => slots(input),
    }
}

/// One of each transport.
fn endpoints() -> impl Iterator<Item = Box<dyn Endpoint>> {
    let settings = VerbsSettings { receive_depth: 2, bulk_slots: 1, ..VerbsSettings::default() };
    [FakeSpec::default(), FakeSpec::efa()].into_iter().map(move |spec| {
        let fabric = FakeFabric::new(0);
        fabric.plug("nic", spec);
        transport::open(fabric.device("nic").unwrap(), 1, &settings).unwrap().endpoint().unwrap()
    })
}

/// The frames of a stream, read as a socket's owner does: never more than the parser asks for.
fn frames(mut stream: &[u8]) -> impl Iterator<Item = Frame> {
    std::iter::from_fn(move || {
        let mut len = 0;
        loop {
            match Frame::parse(stream.get(..len)?).ok()? {
                Parsed::Needs(more @ 1..) => len += more,
                Parsed::Needs(_) => panic!("it asks for nothing"),
                Parsed::Whole(frame) => {
                    stream = &stream[len..];
                    return Some(frame);
                }
            }
        }
    })
}

/// A nonce that depends on the whole stream, so that no search can learn the proof that fits it.
fn nonce(stream: &[u8]) -> [u8; 32] {
    <sha2::Sha256 as sha2::Digest>::digest(stream).into()
}

fn listen(trust: Trust, stream: &[u8]) {
    let gate = Gate { trust, unix: [2; 16], voucher_key: [3; 32] };
    let mut listener = Listener::new(nonce(stream), String::new());
    for frame in frames(stream) {
        let outcome = listener.receive(&frame, &gate, |id| (id[0] == 0).then_some([4; 32]));
        assert!(!matches!(outcome, Ok((_, Some(_)))), "a stranger got in");
    }
}

fn dial(trust: Trust, stream: &[u8]) {
    let mut dialler = Dialler::new(trust, Purpose::Control, nonce(stream), String::new()).0;
    let mut is_from_unix = false;
    for frame in frames(stream) {
        let step = dialler.receive(&frame, is_from_unix);
        assert!(!matches!(step, Ok(DialStep::Done(_))), "a stranger was believed");
        is_from_unix = matches!(step, Ok(DialStep::AskVoucher(..)));
    }
}

/// Makes a stream of slots and loose bytes, and cuts it at places that the input chooses too.
fn slots(mut input: Input<'_>) {
    let cuts = input.bytes();
    let mut stream = Vec::new();
    while !input.0.is_empty() && stream.len() < 200 << 10 {
        match input.byte() {
            0 => stream.extend(input.bytes()),
            fill => {
                let len = input.number();
                stream.extend(len.to_le_bytes());
                stream.resize(stream.len() + len.min(20 << 10).next_multiple_of(8) as usize, fill);
            }
        }
    }
    let mut rest = Input(&stream);
    let lens = cuts.iter().map(|&cut| usize::from(cut).pow(2) / 2).chain([32 << 10; 8]);
    tcp::testkit::read_slots(lens.map(|len| rest.take(len)));
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let (nonce, key) = ([5; 32], [6; 32]);
    let mut seeds = vec![vec![4, 2, 3, 90, 1, 9, 2, 249, 7, 3, 250, 14, 0]];
    for (at, policy) in [(0, Policy::Secret), (5, Policy::SameUser), (10, Policy::Anyone)] {
        let hello = Frame::Hello { nonce, policy, purpose: Purpose::Control }.encode();
        let challenge = Frame::Challenge { nonce, policy, unix: [7; 16] }.encode();
        seeds.push([vec![at], hello, Frame::Proof(key).encode()].concat());
        seeds.push([vec![at + 1], challenge, Frame::Welcome(key).encode()].concat());
    }
    seeds.push([vec![2], Seal::new(&key).close(&"another key")].concat());
    let bodies = endpoints().flat_map(|endpoint| control::testkit::bodies(endpoint.address()));
    seeds.extend(bodies.map(|body| [vec![3], body].concat()));
    seeds
}
