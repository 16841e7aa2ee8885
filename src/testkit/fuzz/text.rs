//! The parsers of what people type and store.

use sha2::{Digest, Sha256};

use crate::config::{self, CoreList, Drive, Idle, Nic, Transport};
use crate::memory::Rights;
use crate::memory::id::Id;
use crate::memory::keys::Keyed;
use crate::wire::descriptor::Descriptor;

/// The first byte chooses the parser. Whatever one accepts must read back from its own output.
pub(super) fn read(input: &[u8]) {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    match choice % 8 {
        0 => descriptor(bytes),
        // No search would find the checksum.
        1 => descriptor(&[bytes, &Sha256::digest(bytes)[..4]].concat()),
        2 => text.parse::<Descriptor>().iter().for_each(|read| descriptor(&read.to_bytes())),
        3 => config::testkit::read_values(&text),
        4 => {
            if let Ok(cores) = config::parse_cores(&text) {
                assert_eq!(config::parse_cores(&CoreList(&cores).to_string()).unwrap(), cores);
            }
        }
        5 => drop((
            Nic::select(&text),
            text.parse::<Transport>(),
            text.parse::<Drive>(),
            text.parse::<Idle>(),
        )),
        6 => config::testkit::read_file(bytes),
        _ => config::testkit::read_variables(&text),
    }
}

fn descriptor(bytes: &[u8]) {
    if let Ok(read) = Descriptor::from_bytes(bytes) {
        assert_eq!(read.to_bytes(), bytes);
        assert_eq!(read.to_string().parse::<Descriptor>().unwrap(), read);
    }
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let descriptor = Descriptor {
        issuer: [1; 16],
        connection: 2,
        grant: Id(3),
        len: 4,
        rights: Rights::all(),
        on_gpu: false,
        exportable: true,
        site: 9,
        region: Id(5),
        offset: 6,
        keys: vec![Keyed { address: 7, key: 8 }],
    };
    let (bytes, text) = (descriptor.to_bytes(), descriptor.to_string());
    let seeds: [(u8, &[u8]); 10] = [
        (0, &bytes),
        (1, &bytes[..bytes.len() - 4]),
        (2, text.as_bytes()),
        (3, b"1.5 MiB"),
        (3, b"1m30.5s"),
        (4, b"2-5,8,0-6:2"),
        (5, b"gpu:0,cuda:1,cpu:0,nic:mlx5_0:1,rxe0,auto"),
        (6, include_bytes!("../../config/fixtures/version-1.toml")),
        (6, b"grace = 500ms\r\n[[nic]]\nselect = 'gpu:0'\ncore = 2-5\n[verbs]\nqps = 2\n"),
        (7, b"NIC=gpu:0,rxe1\nCORE=1-2\nGRACE=1s\nTRANSPORT=tcp\nLISTEN=[::1]:7\nVERBS_QPS=2"),
    ];
    seeds.map(|(choice, bytes)| [&[choice], bytes].concat()).into()
}
