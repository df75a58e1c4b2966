//! A process keeps its journal while hotfix is upgraded. If one of these fails, raise [`VERSION`].

use super::{Copy, Header, VERSION};
use crate::live::ledger::*;
use hotfix_agent::{Batch, Class, Control, Phase, Pin, Record, Route, Slot, Stage, Store, Ticket, Word};
use hotfix_injector::Address as A;
use std::mem::offset_of;

/// [`sample`], as format 1 stores it.
const STORED: &str = "\
    03020304000203040102030402012b2c2d2e2f30310132016c330101016605010607080109010a0b01010c010d010e010f10111213140001\
    151601171801190101031a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1b1c0101671d1e1f200121220101\
    230124012525252525252525252525252525252525252525252525252525252525252525013e262626262626262626262626262626262626\
    262626262626262626262626262627013f404142000101280101680101692901021a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a\
    1a1a1a1a1a1a1a1a1a1b1c0101671d1e1f20012122010123012400013f404142010101280101680101692901021a1a1a1a1a1a1a1a1a1a1a\
    1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1b1c0101671d1e1f20012122010123012400013f404142020101280101680101692901\
    020100016a0001012a016b01010100016a0101012a016b0101010100010134353637380139013a013b3c3d";

/// Has every field and variant, with a different value wherever two could be mistaken for each other.
fn sample() -> Ledger {
    let entry = A(1);
    let region = |purpose| Region { range: A(2)..A(3), free: A(4), purpose };
    let redirect = Redirect {
        name: "f".into(),
        module: A(5),
        spans: vec![A(6)..A(7)],
        site: Splice { at: A(8), original: vec![9], jump: vec![10] },
        site_end: A(11),
        needs_stop: true,
        padding: Some(Splice { at: A(12), original: vec![13], jump: vec![14] }),
        island: Some(A(15)),
        steer: A(16),
        route: A(17),
        gate: A(18),
        trampoline: A(19)..A(20),
        copies_all: false,
        copies: vec![(A(21), A(22))],
        hops: vec![(A(23), A(24))],
        probe: Some(A(25)),
    };
    let image = Loaded {
        digest: [26; 32],
        module: A(27),
        bias: A(28),
        functions: vec![("g".into(), A(29)..A(30))],
        eh_frame: A(31)..A(32),
        bundled_eh_frames: vec![A(33)..A(34)],
        bodies: [(entry, Body { code: A(35), assumes: vec![A(36)] })].into(),
        variables: vec![Kept { identity: [37; 32], file: Some(62), layout: [38; 32], at: A(39) }],
        premises: vec![(63, 64)],
        bindings: 65,
        hooks: 66,
        readiness: Readiness::Linked,
        is_hooked: true,
        on_detach: Some(A(40)),
        folder: Some("h".into()),
        exports: vec![("i".into(), A(41))],
        needs: vec![2],
    };
    let bare = |readiness| Loaded { readiness, variables: vec![], ..image.clone() };
    let patch =
        |image| Patch { name: "j".into(), image, restores: vec![entry], time: 42, user: "k".into(), deployed: true };
    Ledger {
        regions: [Purpose::Data, Purpose::Code, Purpose::Island].map(region).into(),
        agents: vec![Agent { checksum: 43, code: A(44)..A(45), eh_frame: A(46)..A(47) }],
        records: A(48)..A(49),
        modules: [(A(50), Home { path: "l".into(), inode: 51 })].into(),
        redirects: [(entry, redirect)].into(),
        unsettled: [entry].into(),
        images: vec![image.clone(), bare(Readiness::Constructed), bare(Readiness::Spoiled)],
        patches: vec![patch(0)],
        change: Some(Change { patches: vec![patch(1)], gated: [entry].into(), handover: Some([0, 1]) }),
        probe_code: vec![(A(52)..A(53), A(54)..A(55))],
        probing: Probing {
            checksum: 56,
            unwinders: vec![A(57)],
            sessions: vec![A(58)],
            sites: [(A(59), (A(60), A(61)))].into(),
        },
    }
}

#[test]
fn a_ledger_of_format_1_reads_and_is_written_as_ever() {
    assert_eq!((VERSION, hex::encode(postcard::to_stdvec(&sample()).unwrap())), (1, STORED.into()));
    let ledger: Ledger = postcard::from_bytes(&hex::decode(STORED).unwrap()).unwrap();
    ledger.validate().unwrap();
    assert_eq!(format!("{ledger:?}"), format!("{:?}", sample()));
}

#[test]
fn the_shared_structs_keep_their_layouts() {
    /// The fields are consecutive words, and all that there are.
    macro_rules! words {
        ($type:ty: $($field:ident),+) => {{
            let offsets = [$(offset_of!($type, $field)),+, size_of::<$type>()];
            assert!(offsets.iter().enumerate().all(|(index, &offset)| offset == 8 * index), stringify!($type));
        }};
    }
    words!(Copy: at, capacity, len, checksum);
    words!(Control: state, records, capacity, has_fsgsbase, session, storing);
    words!(Route: next, before, after, control, class, tail_callers);
    words!(Record: key, word);
    words!(Batch: control, session, start, len, protection, count);
    words!(Store: at, mask, old, new);
    let header = [
        offset_of!(Header, magic),
        offset_of!(Header, version),
        offset_of!(Header, owner),
        offset_of!(Header, current),
    ];
    assert_eq!(header, [0, 8, 16, 24]);
    assert_eq!([offset_of!(Header, copies), offset_of!(Header, control), size_of::<Header>()], [32, 96, 144]);
}

#[test]
fn phases_pins_and_records_keep_their_encodings() {
    assert_eq!([Phase::Before, Phase::Draining, Phase::Switched, Phase::After].map(|phase| phase as u8), [0, 1, 2, 3]);
    let ticket = |stage| Pin::Ticket(Ticket { slot: Slot::at(8), class: Class(1), stage });
    let pins = [
        Pin::Clear,
        Pin::Entering,
        ticket(Stage::Own),
        ticket(Stage::Issued),
        ticket(Stage::Redeemed),
        Pin::Lapsed,
        Pin::Held,
    ];
    assert_eq!(pins.map(|pin| Word::from(pin).0), [0, 0x10000, 0x20a0000, 0x20b0000, 0x20c0000, 0x50000, 0x60000]);
    assert_eq!(Record::places(Record::key(0x7f00_0000_1000), 256).next(), Some(174));
}

#[test]
fn whatever_passes_validation_can_be_worked_with() {
    let (stored, mut random, mut passed) = (hex::decode(STORED).unwrap(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..5000 {
        let mut bytes = stored.clone();
        (0..3).for_each(|_| bytes[random.usize(..stored.len())] = random.u8(..70));
        let Some(mut ledger) = postcard::from_bytes::<Ledger>(&bytes).ok().filter(|it| it.validate().is_ok()) else {
            continue;
        };
        ledger.conflicts(&ledger.patches);
        ledger.claims();
        ledger.forget(A(5));
        ledger.validate().unwrap();
        passed += 1;
    }
    assert!(passed > 100);
}
