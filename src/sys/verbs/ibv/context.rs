//! Finding devices, opening them and asking what they are. Any cold thread may do it.

use std::ffi::{c_char, c_int};
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::{fs, io, mem};

use super::efadv::Efa;
use super::ffi;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::os::{fork, is_out_of_descriptors};
use crate::sys::verbs::info::choose_gid;
use crate::sys::verbs::{GidInfo, GidKind, LinkLayer, NicInfo, NicLimits, PortInfo, PortState};

const LINK_LAYER_ETHERNET: u8 = 2;

/// Every RDMA device of this machine, sorted by name. One that cannot be used says why.
pub(crate) fn devices() -> Result<Vec<NicInfo>> {
    let list = DeviceList::new("list RDMA devices")?;
    let describe = |device: Listed<'_>| {
        device.open().and_then(|context| context.info()).unwrap_or_else(|error| NicInfo {
            name: device.name(),
            vendor_id: 0,
            part_id: 0,
            firmware: String::new(),
            rdma_read: false,
            limits: NicLimits::default(),
            unsupported: Some(error.to_string()),
            ports: Vec::new(),
        })
    };
    let mut nics: Vec<_> = list.iter().map(describe).collect();
    nics.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(nics)
}

struct DeviceList {
    devices: NonNull<*mut ffi::ibv_device>,
    count: usize,
}

impl DeviceList {
    fn new(action: &str) -> Result<Self> {
        if let Some(reason) = ffi::absence() {
            let cause = format!("libibverbs.so.1 is not installed, or cannot be loaded ({reason})");
            return Err(Error::new(ErrorKind::NoDevice, action, cause)
                .remedy("install libibverbs1 and ibverbs-providers, or rdma-core"));
        }
        let mut count = 0;
        // SAFETY: `count` is writable.
        if let Some(devices) = NonNull::new(unsafe { ffi::ibv_get_device_list(&mut count) }) {
            return Ok(Self { devices, count: count as usize });
        }
        let cause = io::Error::last_os_error();
        Err(match cause.raw_os_error() {
            Some(libc::ENOSYS) => {
                Error::new(ErrorKind::NoDevice, action, "the kernel has no RDMA support")
                    .remedy("load ib_uverbs and the NIC's driver")
            }
            _ => Error::new(ErrorKind::Verbs, action, cause),
        })
    }

    fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: The list holds `count` pointers until it is freed.
        unsafe { std::slice::from_raw_parts(self.devices.as_ptr(), self.count) }.iter().map(Listed)
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: The list is ours, and contexts that were opened from it outlive it by design.
        unsafe { ffi::ibv_free_device_list(self.devices.as_ptr()) }
    }
}

/// A device, valid while its list is.
#[derive(Clone, Copy)]
struct Listed<'a>(&'a *mut ffi::ibv_device);

impl Listed<'_> {
    fn name(self) -> String {
        // SAFETY: The list keeps the device alive.
        text(unsafe { &(**self.0).name })
    }

    fn open(self) -> Result<Context> {
        let name = self.name();
        // SAFETY: The list keeps the device alive.
        let Some(raw) = NonNull::new(unsafe { ffi::ibv_open_device(*self.0) }) else {
            let cause = io::Error::last_os_error();
            return Err(Error::new(ErrorKind::NoDevice, format_args!("open {name}"), cause)
                .remedy("give this user or container access to /dev/infiniband"));
        };
        // SAFETY: As above.
        let (path, transport) = unsafe { (&(**self.0).ibdev_path, (**self.0).transport_type) };
        fork::watch();
        let (sysfs, born) = (text(path).into(), fork::generation());
        let mut context = Context { raw, name, sysfs, transport, is_efa: false, born };
        context.is_efa = context.attributes()?.vendor_id == NicInfo::AMAZON_VENDOR_ID;
        Ok(context)
    }
}

/// An open device.
pub(super) struct Context {
    raw: NonNull<ffi::ibv_context>,
    pub name: String,
    sysfs: PathBuf,
    transport: ffi::ibv_transport_type::Type,
    is_efa: bool,
    /// The fork generation that opened it.
    born: u32,
}

// SAFETY: libibverbs allows every call on a context from any thread.
unsafe impl Send for Context {}
// SAFETY: As above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(name: &str) -> Result<Self> {
        let action = format!("open {name}");
        let list = DeviceList::new(&action)?;
        if let Some(device) = list.iter().find(|device| device.name() == name) {
            return device.open();
        }
        let names: Vec<_> = list.iter().map(Listed::name).collect();
        let remedy = match names.is_empty() {
            true => "this machine shows none".to_owned(),
            false => format!("choose one of {}", names.join(", ")),
        };
        Err(Error::new(ErrorKind::NoDevice, action, "there is no such RDMA device").remedy(remedy))
    }

    pub fn raw(&self) -> *mut ffi::ibv_context {
        self.raw.as_ptr()
    }

    /// Whether this is a forked child, whose every command would act on the parent's objects.
    pub fn is_inherited(&self) -> bool {
        self.born != fork::generation()
    }

    /// Runs the call that destroys an object, unless the object is the parent's.
    pub fn destroy(&self, what: &str, call: impl FnOnce() -> c_int) {
        if !self.is_inherited()
            && let Err(cause) = check(call())
        {
            tracing::warn!(nic = self.name, %cause, "cannot destroy {what}");
        }
    }

    fn attributes(&self) -> Result<ffi::ibv_device_attr> {
        // SAFETY: The struct is plain integers.
        let mut device: ffi::ibv_device_attr = unsafe { mem::zeroed() };
        // SAFETY: The context is open and the struct is writable.
        check(unsafe { ffi::ibv_query_device(self.raw(), &mut device) }).map_err(|cause| {
            Error::new(ErrorKind::Verbs, format_args!("query {}", self.name), cause)
        })?;
        Ok(device)
    }

    pub fn info(&self) -> Result<NicInfo> {
        let device = self.attributes()?;
        // SAFETY: The context is open.
        let efa = self.is_efa.then(|| unsafe { Efa::of(self.raw()) });
        let unsupported = match (&efa, self.transport) {
            (Some(efa), _) => efa.as_ref().err().map(io::Error::to_string),
            (None, ffi::ibv_transport_type::IBV_TRANSPORT_IB) => None,
            (None, ffi::ibv_transport_type::IBV_TRANSPORT_IWARP) => {
                Some("iWARP connects only through the RDMA connection manager".to_owned())
            }
            (None, _) => Some("it speaks neither InfiniBand nor RoCE".to_owned()),
        };
        let limit = |value: c_int| value.max(0) as u32;
        Ok(NicInfo {
            name: self.name.clone(),
            vendor_id: device.vendor_id,
            part_id: device.vendor_part_id,
            firmware: text(&device.fw_ver),
            rdma_read: efa.is_none_or(|efa| efa.is_ok_and(|(_, it)| it.max_read_bytes() > 0)),
            limits: NicLimits {
                max_registration_bytes: device.max_mr_size,
                max_registrations: limit(device.max_mr),
                max_queue_pairs: limit(device.max_qp),
                max_queue_depth: limit(device.max_qp_wr),
                max_completion_depth: limit(device.max_cqe),
                max_reads_out: limit(device.max_qp_init_rd_atom),
                max_reads_in: limit(device.max_qp_rd_atom),
            },
            unsupported,
            ports: (1..=device.phys_port_cnt).filter_map(|port| self.port(port).ok()).collect(),
        })
    }

    pub fn port_attributes(&self, number: u8) -> io::Result<ffi::ibv_port_attr> {
        // SAFETY: The struct is plain integers. The call may leave its tail unwritten.
        let mut port: ffi::ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: The context is open and the struct is writable.
        check(unsafe { ffi::query_port(self.raw(), number, &mut port) })?;
        Ok(port)
    }

    pub fn port(&self, number: u8) -> io::Result<PortInfo> {
        let port = self.port_attributes(number)?;
        let rate = fs::read_to_string(self.sysfs.join(format!("ports/{number}/rate")));
        let rate = match rate {
            // The GID table would seem to be empty.
            Err(cause) if is_out_of_descriptors(&cause) => return Err(cause),
            rate => rate.ok(),
        };
        let link_layer = match port.link_layer {
            _ if self.is_efa => LinkLayer::Efa,
            LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        };
        // An address names its source GID in eight bits, so later entries are of no use.
        let gids: Vec<_> = (0..port.gid_tbl_len.min(256))
            .filter_map(|index| self.gid(number, index as u8, link_layer).transpose())
            .collect::<io::Result<_>>()?;
        Ok(PortInfo {
            number,
            state: port_state(&port),
            link_layer,
            rate_gbps: rate.and_then(|rate| rate.split(' ').next()?.parse().ok()).unwrap_or(0.0),
            mtu_bytes: 128 << port.active_mtu.clamp(1, 5),
            max_message_bytes: port.max_msg_sz,
            lid: port.lid,
            chosen_gid: choose_gid(&gids),
            gids,
        })
    }

    fn gid(&self, port: u8, index: u8, link_layer: LinkLayer) -> io::Result<Option<GidInfo>> {
        let mut gid = ffi::ibv_gid { raw: [0; 16] };
        // SAFETY: The context is open and the GID is writable.
        match check(unsafe { ffi::ibv_query_gid(self.raw(), port, index.into(), &mut gid) }) {
            // SAFETY: Both forms of the union are 16 plain bytes.
            Ok(()) => Ok(self.describe_gid((port, index), unsafe { gid.raw }.into(), link_layer)),
            Err(cause) if is_out_of_descriptors(&cause) => Err(cause),
            Err(_) => Ok(None),
        }
    }

    fn describe_gid(
        &self,
        (port, index): (u8, u8),
        value: Ipv6Addr,
        link_layer: LinkLayer,
    ) -> Option<GidInfo> {
        // An unused entry is all zeros, or on InfiniBand a bare subnet prefix.
        if value.is_unspecified()
            || (link_layer == LinkLayer::InfiniBand && value.to_bits() as u64 == 0)
        {
            return None;
        }
        let attribute = |name| self.port_file(port, &format!("gid_attrs/{name}/{index}"));
        let kind = match link_layer {
            LinkLayer::InfiniBand | LinkLayer::Efa => GidKind::InfiniBand,
            LinkLayer::Ethernet if attribute("types")? == "RoCE v2" => GidKind::RoceV2,
            LinkLayer::Ethernet => GidKind::RoceV1,
        };
        Some(GidInfo { index, value, kind, netdev: attribute("ndevs") })
    }

    fn port_file(&self, port: u8, name: &str) -> Option<String> {
        let text = fs::read_to_string(self.sysfs.join(format!("ports/{port}/{name}"))).ok()?;
        Some(text.trim().to_owned())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: The context is ours, and everything made from it holds it.
        self.destroy("a context", || unsafe { ffi::ibv_close_device(self.raw()) });
    }
}

pub(super) fn port_state(port: &ffi::ibv_port_attr) -> PortState {
    use ffi::ibv_port_state::*;
    match port.state {
        IBV_PORT_INIT => PortState::Init,
        IBV_PORT_ARMED => PortState::Armed,
        IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
        _ => PortState::Down,
    }
}

/// Most calls return an error number; a few return -1 and set `errno`.
pub(super) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Constructors return null and set `errno`.
pub(super) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

fn text(chars: &[c_char]) -> String {
    let bytes: Vec<_> = chars.iter().map(|&c| c.to_ne_bytes()[0]).take_while(|&c| c != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
