use proptest::prelude::*;

use super::*;

const ATTACH_KEY: Key = [9; 32];
const SESSION: SessionId = [8; 16];

fn secret(text: &str) -> Trust {
    Trust::new(Some(text.as_bytes()), false)
}

fn gate(trust: Trust) -> Gate {
    Gate { trust, unix: [3; 16], voucher_key: [4; 32] }
}

/// Runs a handshake to its end, and gives every frame on the socket to `meddle` first.
fn shake(
    (trust, purpose, addresses): (Trust, Purpose, &str),
    gate: &Gate,
    mut meddle: impl FnMut(&mut Frame),
) -> Result<(Keys, Keys), Failure> {
    let (mut dialler, mut frame) = Dialler::new(trust, purpose, [1; 32], addresses.into());
    let mut listener = Listener::new([2; 32], "a b".into());
    loop {
        meddle(&mut frame);
        let known = |session: &SessionId| (*session == SESSION).then_some(ATTACH_KEY);
        let (mut reply, outcome) = listener.receive(&frame, gate, known)?;
        meddle(&mut reply);
        let mut step = dialler.receive(&reply, false)?;
        if let DialStep::AskVoucher(_, Frame::AskVoucher { ticket }) = step {
            step = dialler.receive(&Frame::Voucher(gate.voucher(&ticket)), true)?;
        }
        match (step, outcome) {
            (DialStep::Send(next), None) => frame = next,
            (DialStep::Done(keys), Some((_, theirs))) => return Ok((keys, theirs)),
            _ => panic!("the sides disagree on whether it is over"),
        }
    }
}

fn outcome(dialler: Trust, listener: Trust) -> Result<(), Failure> {
    let (ours, theirs) = shake((dialler, Purpose::Control, "a b"), &gate(listener), |_| {})?;
    assert_eq!((ours.session, ours.attach), (theirs.session, theirs.attach));
    assert_eq!((ours.send, ours.receive), (theirs.receive, theirs.send));
    assert_ne!(ours.send, ours.receive);
    Ok(())
}

#[test]
fn every_pair_of_policies_has_its_outcome() {
    let refused = |refusal| Err(Failure::Refused(refusal));
    assert_eq!(outcome(secret("a"), secret("a")), Ok(()));
    assert_eq!(outcome(secret("a"), secret("b")), refused(Refusal::WrongProof));
    for none in [Trust::SameUser, Trust::Anyone] {
        assert_eq!(outcome(none, secret("a")), refused(Refusal::NeedsSecret));
        assert_eq!(outcome(secret("a"), none), refused(Refusal::HasNoSecret));
        assert_eq!(outcome(none, Trust::SameUser), Ok(()));
        assert_eq!(outcome(none, Trust::Anyone), Ok(()));
    }
}

#[test]
fn a_voucher_fits_only_its_own_socket() {
    let relayed = shake((Trust::SameUser, Purpose::Control, "a c"), &gate(Trust::SameUser), |_| {});
    assert_eq!(relayed.err(), Some(Failure::Refused(Refusal::WrongProof)));
}

#[test]
fn a_voucher_counts_only_from_the_unix_socket() {
    let (mut dialler, _) = Dialler::new(Trust::SameUser, Purpose::Control, [1; 32], String::new());
    let challenge = Frame::Challenge { nonce: [2; 32], policy: Policy::Anyone, unix: [3; 16] };
    assert!(matches!(dialler.receive(&challenge, false), Ok(DialStep::AskVoucher(..))));
    assert_eq!(dialler.receive(&Frame::Voucher([0; 32]), false).err(), Some(Failure::Garbage));
}

#[test]
fn a_changed_frame_fails_the_proof() {
    let run = |meddle: &mut dyn FnMut(&mut Frame)| {
        shake((secret("a"), Purpose::Control, "a b"), &gate(secret("a")), meddle).err()
    };
    let wrong = Some(Failure::Refused(Refusal::WrongProof));
    let mut in_hello = |frame: &mut Frame| {
        if let Frame::Hello { nonce, .. } = frame {
            nonce[0] ^= 1;
        }
    };
    assert_eq!(run(&mut in_hello), wrong);
    let mut in_challenge = |frame: &mut Frame| {
        if let Frame::Challenge { unix, .. } = frame {
            unix[0] ^= 1;
        }
    };
    assert_eq!(run(&mut in_challenge), wrong);
    let mut seen = Key::default();
    let mut reflect = |frame: &mut Frame| match frame {
        Frame::Proof(proof) => seen = *proof,
        Frame::Welcome(proof) => *proof = seen,
        _ => {}
    };
    assert_eq!(run(&mut reflect), Some(Failure::Impostor));
}

#[test]
fn a_later_socket_proves_its_sessions_key() {
    let attach = |key, session| {
        let purpose = Purpose::Attach(session, Attachment::Lane { index: 1, count: 2 });
        shake((key, purpose, ""), &gate(Trust::Anyone), |_| {}).err()
    };
    let refused = |refusal| Some(Failure::Refused(refusal));
    assert_eq!(attach(Trust::Secret(ATTACH_KEY), SESSION), None);
    assert_eq!(attach(Trust::Secret([0; 32]), SESSION), refused(Refusal::WrongProof));
    assert_eq!(attach(Trust::Anyone, SESSION), refused(Refusal::NeedsSecret));
    assert_eq!(attach(Trust::Secret(ATTACH_KEY), [0; 16]), refused(Refusal::UnknownSession));
}

#[test]
fn a_frame_is_read_to_its_end_and_no_further() {
    let purpose = Purpose::Attach(SESSION, Attachment::Unix);
    let frame = Frame::Hello { nonce: [1; 32], policy: Policy::Secret, purpose };
    let bytes = frame.encode();
    for len in 0..bytes.len() {
        let Ok(Parsed::Needs(more)) = Frame::parse(&bytes[..len]) else { panic!("at {len}") };
        assert!(more > 0 && len + more <= bytes.len());
    }
    assert_eq!(Frame::parse(&bytes), Ok(Parsed::Whole(frame)));
}

#[test]
fn garbage_other_versions_and_long_frames_are_refused_early() {
    assert_eq!(Frame::parse(b"G"), Err(Failure::Garbage));
    assert_eq!(Frame::parse(b"spinlane\x07\x00\xff\xff"), Ok(Parsed::Needs(RELEASE_BYTES)));
    let later = Failure::Version(Version { protocol: 7, release: [1, 2, 3] });
    assert_eq!(Frame::parse(b"spinlane\x07\x00\xff\xff\x01\0\x02\0\x03\0"), Err(later));
    for len in [5, 129] {
        let header = [&MAGIC[..], &PROTOCOL.to_le_bytes(), &[len, 0]].concat();
        assert_eq!(Frame::parse(&header), Err(Failure::Garbage));
    }
}

#[test]
fn releases_with_one_protocol_get_through() {
    let from_another_release = |frame: &mut Frame| {
        let mut bytes = frame.encode();
        bytes[HEADER_BYTES..][..RELEASE_BYTES].fill(9);
        let Ok(Parsed::Whole(read)) = Frame::parse(&bytes) else { panic!("it is refused") };
        *frame = read;
    };
    let dialler = (secret("a"), Purpose::Control, "a b");
    assert!(shake(dialler, &gate(secret("a")), from_another_release).is_ok());
}

proptest! {
    #![proptest_config(crate::testkit::properties())]

    #[test]
    fn no_body_opens_a_session(body in prop::collection::vec(0..8u8, 0..80)) {
        let len = (body.len() as u16).to_le_bytes();
        let bytes = [&MAGIC[..], &PROTOCOL.to_le_bytes(), &len, &body].concat();
        if let Ok(Parsed::Whole(frame)) = Frame::parse(&bytes) {
            let mut listener = Listener::new([2; 32], String::new());
            let step = listener.receive(&frame, &gate(secret("a")), |_| None);
            prop_assert!(!matches!(step, Ok((_, Some(_)))));
        }
    }
}
