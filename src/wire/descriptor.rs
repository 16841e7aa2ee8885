//! The serialised form of a grant. It is stored data: every later release reads version 1.
//!
//! All numbers are little-endian. In order: the magic `SPLD`, the version (1 byte), rights (1),
//! flags (1: bit 0 for GPU memory, bit 1 for exportable memory, and above them the memory's site, or
//! 0), the number of keys (1), the issuing engine's instance (16), the connection (8), the grant (8),
//! its length (8), the region (8), the grant's offset in it (8), per key an address (8) and a key (4),
//! and the first 4 bytes of the SHA-256 of all that. The text form is `spinlane:` and those bytes in
//! unpadded URL-safe base64.

use std::fmt;
use std::str::FromStr;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::de::{self, Deserialize, Deserializer};
use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::Rights;
use crate::memory::id::Id;
use crate::memory::keys::Keyed;
use crate::topology::Site;

const MAGIC: [u8; 4] = *b"SPLD";
const VERSION: u8 = 1;
const PREFIX: &str = "spinlane:";
const CHECK_BYTES: usize = 4;
const MAX_BYTES: usize = size_of::<Head>() + 255 * size_of::<Key>() + CHECK_BYTES;
const ON_GPU: u8 = 1;
const EXPORTABLE: u8 = 2;
const SITE_SHIFT: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    magic: [u8; 4],
    version: u8,
    rights: u8,
    flags: u8,
    keys: u8,
    issuer: [u8; 16],
    connection: U64,
    grant: U64,
    len: U64,
    region: U64,
    offset: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Key {
    address: U64,
    key: U32,
}

/// A [grant](crate::Grant) in a form that travels: as bytes, as text, or through serde.
///
/// Send it to the peer by any means, and [import](crate::Peer::import) it there. It works for that
/// peer alone, and only for as long as the connection and the grant last.
#[derive(Clone, PartialEq, Eq)]
pub struct Descriptor {
    pub(crate) issuer: [u8; 16],
    pub(crate) connection: u64,
    pub(crate) grant: Id,
    pub(crate) len: u64,
    pub(crate) rights: Rights,
    pub(crate) on_gpu: bool,
    /// Whether to ask for the region: on one host to map it, and on verbs for its table of keys.
    pub(crate) exportable: bool,
    pub(crate) site: Site,
    pub(crate) region: Id,
    /// Where the grant starts in its region.
    pub(crate) offset: u64,
    /// The start of the grant, by the issuer's NIC: for all of them, or for none.
    pub(crate) keys: Vec<Keyed>,
}

fn malformed(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::BadDescriptor, "read a descriptor", cause)
}

impl Descriptor {
    /// The binary form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let head = Head {
            magic: MAGIC,
            version: VERSION,
            rights: self.rights.bits(),
            flags: (u8::from(self.on_gpu) * ON_GPU)
                | (u8::from(self.exportable) * EXPORTABLE)
                | (self.site << SITE_SHIFT),
            keys: self.keys.len() as u8,
            issuer: self.issuer,
            connection: self.connection.into(),
            grant: self.grant.0.into(),
            len: self.len.into(),
            region: self.region.0.into(),
            offset: self.offset.into(),
        };
        let mut bytes = head.as_bytes().to_vec();
        for keyed in &self.keys {
            bytes.extend(Key { address: keyed.address.into(), key: keyed.key.into() }.as_bytes());
        }
        bytes.extend(&Sha256::digest(&bytes)[..CHECK_BYTES]);
        bytes
    }

    /// Reads the binary form.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::BadDescriptor`] if the bytes are no descriptor, are cut short or altered, or
    /// come from a later release with a new format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(&MAGIC) {
            None => return Err(malformed("these bytes are no spinlane descriptor")),
            Some([version, ..]) if *version != VERSION => {
                let cause = format!("it has format {version}, and this release reads {VERSION}");
                return Err(malformed(cause).remedy("upgrade spinlane"));
            }
            Some(_) => {}
        }
        let short = || malformed(format!("it is cut short at {} bytes", bytes.len()));
        let (head, rest) = Head::ref_from_prefix(bytes).map_err(|_| short())?;
        let (keys, check) =
            <[Key]>::ref_from_prefix_with_elems(rest, head.keys.into()).map_err(|_| short())?;
        match check.len().checked_sub(CHECK_BYTES).ok_or_else(short)? {
            0 => {}
            extra => return Err(malformed(format!("{extra} bytes follow its end"))),
        }
        if Sha256::digest(&bytes[..bytes.len() - CHECK_BYTES])[..CHECK_BYTES] != *check {
            return Err(malformed("its checksum is wrong, so it was altered on its way"));
        }
        let rights = Rights::from_bits(head.rights);
        let fits = head.offset.get().checked_add(head.len.get()).is_some();
        let Some(rights) = rights.filter(|_| fits) else {
            return Err(malformed("its rights or length are not valid"));
        };
        let keyed = |key: &Key| Keyed { address: key.address.get(), key: key.key.get() };
        Ok(Self {
            issuer: head.issuer,
            connection: head.connection.get(),
            grant: Id(head.grant.get()),
            len: head.len.get(),
            rights,
            on_gpu: head.flags & ON_GPU != 0,
            exportable: head.flags & EXPORTABLE != 0,
            site: head.flags >> SITE_SHIFT,
            region: Id(head.region.get()),
            offset: head.offset.get(),
            keys: keys.iter().map(keyed).collect(),
        })
    }
}

/// It leaves the keys out, so that they stay out of logs.
impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Descriptor(grant {}, {} bytes, {:?})", self.grant.0, self.len, self.rights)
    }
}

/// The text form, which is safe in a URL, in JSON and in a shell.
impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(self.to_bytes()))
    }
}

/// Reads the text form. White space around it is ignored.
impl FromStr for Descriptor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(encoded) = text.trim().strip_prefix(PREFIX) else {
            return Err(malformed(format!("its text does not start with `{PREFIX}`")));
        };
        if encoded.len() > 2 * MAX_BYTES {
            return Err(malformed("its text is longer than any descriptor"));
        }
        let bytes = URL_SAFE_NO_PAD.decode(encoded.trim_end_matches('='));
        Self::from_bytes(
            &bytes.map_err(|cause| malformed(format!("its text is damaged: {cause}")))?,
        )
    }
}

/// Text in a format that people read, and bytes in any other.
impl Serialize for Descriptor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => serializer.serialize_bytes(&self.to_bytes()),
        }
    }
}

impl<'de> Deserialize<'de> for Descriptor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl de::Visitor<'_> for Either {
            type Value = Descriptor;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a spinlane descriptor")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Descriptor, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Descriptor, E> {
                Descriptor::from_bytes(bytes).map_err(E::custom)
            }
        }

        match deserializer.is_human_readable() {
            true => deserializer.deserialize_str(Either),
            false => deserializer.deserialize_bytes(Either),
        }
    }
}
