//! What the two sides of a test are made of. Plain data.

use std::fmt;
use std::rc::Rc;

#[cfg(feature = "testkit")]
use spinlane::testkit::{self, Allocator};
use spinlane::topology::{NicInfo, Topology};
use spinlane::{Builder, Drive, Engine, Idle, Nic, Place, Pool, Region, Transport};

use super::PATIENCE;
use super::threads::two_cores;

/// Where a side's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Host memory that the engine allocates.
    Engine,
    /// The caller's own host memory.
    Caller,
    /// Memory of GPU 0 that the engine allocates.
    Gpu,
    /// The caller's own memory of GPU 0. It is never freed.
    #[cfg(feature = "testkit")]
    CallerGpu(Allocator),
}

impl Memory {
    pub fn is_on_gpu(self) -> bool {
        !matches!(self, Self::Engine | Self::Caller)
    }

    /// A region of zeros.
    pub fn region(self, engine: &Engine, len: usize) -> Region {
        match self {
            Self::Engine => engine.allocate(len as u64, Place::Host),
            Self::Caller => engine.adopt(vec![0; len]),
            Self::Gpu => engine.allocate(len as u64, Place::Gpu(0)),
            #[cfg(feature = "testkit")]
            // SAFETY: The memory is new, and lives until the process ends.
            Self::CallerGpu(from) => unsafe { engine.register(zeros(from, len), len as u64, ()) },
        }
        .unwrap()
    }

    pub fn pool(self, engine: &Engine, slots: usize, slot_bytes: usize) -> Pool {
        let len = slots * slot_bytes;
        match self {
            Self::Engine => engine.pool(slots, slot_bytes, Place::Host),
            Self::Gpu => engine.pool(slots, slot_bytes, Place::Gpu(0)),
            Self::Caller => {
                let mut bytes = vec![0; len];
                // SAFETY: The vector is its own owner, and nothing else reaches its bytes.
                unsafe { engine.pool_in(bytes.as_mut_ptr(), len as u64, slot_bytes, bytes) }
            }
            #[cfg(feature = "testkit")]
            // SAFETY: The memory is new, and lives until the process ends.
            Self::CallerGpu(from) => unsafe {
                engine.pool_in(zeros(from, len), len as u64, slot_bytes, ())
            },
        }
        .unwrap()
    }
}

#[cfg(feature = "testkit")]
fn zeros(allocator: Allocator, len: usize) -> *mut u8 {
    let address = allocator.allocate(len.max(1)).unwrap();
    // SAFETY: The range has just been allocated.
    unsafe { testkit::write(address, &vec![0; len.max(1)]) }.unwrap();
    address as *mut u8
}

/// The NICs of the first and the second side.
///
/// `SPINLANE_TEST_NICS` lists devices, which are dealt out in turn: `mlx5_0,mlx5_1`, or just
/// `mlx5_0` for both. Without it they are the guest's `rxe0` and `rxe1`, or else the first device.
pub fn nics() -> [String; 2] {
    let listed = std::env::var("SPINLANE_TEST_NICS").unwrap_or_else(|_| {
        let devices = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
        let mut names: Vec<_> = devices.flat_map(|entry| entry.file_name().into_string()).collect();
        names.sort();
        match names.iter().any(|name| name == "rxe1") {
            true => "rxe0,rxe1".into(),
            false => names.into_iter().next().expect("this machine has no RDMA device"),
        }
    });
    let mut names = listed.split(',').cycle();
    [(); 2].map(|()| names.next().unwrap().trim().to_owned())
}

/// `SPINLANE_TEST_DIRECT=1` runs every test of verbs with direct posting.
fn is_direct() -> bool {
    std::env::var_os("SPINLANE_TEST_DIRECT").is_some_and(|value| value == "1")
}

/// What the first side's NIC says of itself.
pub fn nic_info() -> NicInfo {
    let [name, _] = nics();
    Topology::discover().nics.into_iter().find(|nic| nic.info.name == name).unwrap().info
}

type Tweak = Rc<dyn Fn(Builder, usize) -> Builder>;

/// How the two engines of a test are built. Arrays hold the first side, then the second.
#[derive(Clone)]
pub struct Setup {
    pub transport: Transport,
    pub drive: Drive,
    pub memory: [Memory; 2],
    /// The depth of each side's port.
    pub depth: usize,
    nics: Option<[String; 2]>,
    tweaks: Vec<Tweak>,
}

impl Setup {
    /// With engine memory on both sides.
    pub fn new(transport: Transport, drive: Drive) -> Self {
        let memory = [Memory::Engine; 2];
        Self { transport, drive, memory, depth: 256, nics: None, tweaks: Vec::new() }
    }

    /// This transport in both drives.
    pub fn drives(transport: Transport) -> Vec<Self> {
        [Drive::Thread, Drive::Inline].map(|drive| Self::new(transport, drive)).into()
    }

    /// Shared memory and TCP, in both drives.
    pub fn on_host() -> Vec<Self> {
        [Transport::Shm, Transport::Tcp].into_iter().flat_map(Self::drives).collect()
    }

    /// Shared memory or TCP with two pollers that sleep, and so two links, unless there is one core.
    pub fn two_pollers(transport: Transport) -> Self {
        Self::new(transport, Drive::Thread).tweak(move |builder, _| {
            let entry = Nic::select(&transport.to_string()).unwrap();
            builder.nic(entry.cores(two_cores()).idle(Idle::Sleep))
        })
    }

    /// Verbs in both drives.
    pub fn on_verbs() -> Vec<Self> {
        Self::drives(Transport::Verbs)
    }

    pub fn memory(self, first: Memory, second: Memory) -> Self {
        Self { memory: [first, second], ..self }
    }

    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// Selectors in place of [`nics`], such as `"rxe0,rxe2"` and `"rxe1,rxe3"`.
    pub fn nics(self, first: &str, second: &str) -> Self {
        Self { nics: Some([first, second].map(str::to_owned)), ..self }
    }

    /// Sets a key of both engines.
    pub fn set(self, key: &'static str, value: &str) -> Self {
        let value = value.to_owned();
        self.tweak(move |builder, _| builder.set(key, &value).unwrap())
    }

    /// Gives a peer all the time that it needs to confirm a revocation, and to get its links back.
    pub fn patient(self) -> Self {
        self.tweak(|builder, _| builder.grace(PATIENCE))
    }

    /// Changes each builder last of all. The number is 0 for the first side and 1 for the second.
    pub fn tweak(mut self, tweak: impl Fn(Builder, usize) -> Builder + 'static) -> Self {
        self.tweaks.push(Rc::new(tweak));
        self
    }

    /// The builder of side 0 or 1. It listens on loopback, and a stall does not lose it a peer.
    pub fn builder(&self, side: usize) -> Builder {
        let mut builder = Engine::builder()
            .ignore_environment()
            .listen("127.0.0.1:0")
            .drive(self.drive)
            .peer_timeout(PATIENCE)
            .set("handshake_timeout", &format!("{}s", 2 * PATIENCE.as_secs()))
            .unwrap();
        builder = match self.transport {
            Transport::Local => builder.transport(Transport::Shm),
            Transport::Verbs => {
                let selector = &self.nics.clone().unwrap_or_else(nics)[side];
                let builder = builder.set("verbs.direct", &is_direct().to_string()).unwrap();
                builder.transport(Transport::Verbs).nic(Nic::select(selector).unwrap())
            }
            transport => builder.transport(transport),
        };
        self.tweaks.iter().fold(builder, |builder, tweak| tweak(builder, side))
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, drive, memory: [first, second], .. } = self;
        write!(f, "{transport}, {drive} drive, {first:?} and {second:?} memory")
    }
}
