//! An open device with its registrations and events. Any cold thread may use it.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Once};

use rustix::io::ioctl_fionbio;
use rustix::process::{Resource, getrlimit};

use super::context::{Context, check, created};
use super::direct::DirectQueues;
use super::domain::Domain;
use super::ffi;
use super::indirect::IndirectKey;
use super::mlx5dv::Mlx5;
use super::queues::RealQueues;
use super::srd::RealSrd;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::os::random;
use crate::sys::verbs::provider::{Device, Event, MemoryKey, Queues, Shape, Source};
use crate::sys::verbs::srd::SrdDevice;
use crate::sys::verbs::work::{Access, Segment};
use crate::sys::verbs::{NicInfo, PortInfo};

/// `IBV_QPF_GRH_REQUIRED`, a macro that the bindings lack.
const PORT_NEEDS_GLOBAL_ROUTE: u8 = 1;

pub(crate) fn open(name: &str) -> Result<Arc<dyn Device>> {
    protect_from_fork();
    let failed = |cause| Error::new(ErrorKind::Verbs, format_args!("open {name}"), cause);
    let context = Context::open(name)?;
    // SAFETY: The context is open, and so is its descriptor.
    let events = unsafe { BorrowedFd::borrow_raw((*context.raw()).async_fd) };
    ioctl_fionbio(events, true).map_err(|errno| failed(io::Error::from(errno)))?;
    Ok(Arc::new(RealDevice(Arc::new(Domain::new(context).map_err(failed)?))))
}

/// Older kernels share pinned pages with a child, and the parent's next write to one would move it
/// away from under the NIC. libibverbs can keep such pages out of children.
///
/// That takes whole pages of the heap from a child, which then crashes on its own data. Some
/// versions do it even where the kernel copies pinned pages, so it is asked for only if needed.
fn protect_from_fork() {
    /// `IBV_FORK_UNNEEDED`, which the two bindings spell differently.
    const UNNEEDED: c_int = 2;
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: The call takes nothing.
        if unsafe { ffi::ibv_is_fork_initialized() } as c_int == UNNEEDED {
            return;
        }
        // SAFETY: The call takes nothing.
        if let Err(cause) = check(unsafe { ffi::ibv_fork_init() })
            && cause.raw_os_error() == Some(libc::EINVAL)
        {
            tracing::warn!("RDMA memory is not safe across fork here; set RDMAV_FORK_SAFE=1");
        }
    });
}

struct RealDevice(Arc<Domain>);

impl Device for RealDevice {
    fn info(&self) -> Result<NicInfo> {
        self.0.context.info()
    }

    fn port(&self, port: u8) -> io::Result<PortInfo> {
        self.0.context.port(port)
    }

    fn needs_global_route(&self, port: u8) -> bool {
        let port = self.0.context.port_attributes(port);
        port.is_ok_and(|port| port.flags & PORT_NEEDS_GLOBAL_ROUTE != 0)
    }

    fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: The context is open and `key` is writable.
        let code =
            unsafe { ffi::ibv_query_pkey(self.0.context.raw(), port, index.into(), &mut key) };
        (code == 0).then_some(u16::from_be(key))
    }

    fn is_inherited(&self) -> bool {
        self.0.context.is_inherited()
    }

    fn locked_limit_bytes(&self) -> Option<u64> {
        getrlimit(Resource::Memlock).current
    }

    fn first_packet(&self) -> Result<u32> {
        let mut bytes = [0; 4];
        random::fill(&mut bytes[..3])?;
        Ok(u32::from_le_bytes(bytes))
    }

    unsafe fn register(
        self: Arc<Self>,
        source: Source<'_>,
        access: Access,
    ) -> io::Result<Box<dyn MemoryKey>> {
        let (domain, access) = (self.0.raw(), access.bits());
        // SAFETY: The domain is alive, and the caller vouches for the memory.
        let region = created(unsafe {
            match source {
                Source::Host { address, len } | Source::PeerMemory { address, len } => {
                    ffi::ibv_reg_mr_iova2(domain, address as _, len as usize, address, access)
                }
                Source::DmaBuf { fd, offset, len, iova } => {
                    let (fd, access) = (fd.as_raw_fd(), access as c_int);
                    ffi::ibv_reg_dmabuf_mr(domain, offset, len as usize, iova, fd, access)
                }
            }
        })?;
        Ok(Box::new(RealKey { region, domain: self.0.clone() }))
    }

    unsafe fn indirect_key(
        self: Arc<Self>,
        address: u64,
        entries: &[Segment],
        access: Access,
    ) -> io::Result<Box<dyn MemoryKey>> {
        // SAFETY: The caller's promise is passed on.
        Ok(Box::new(unsafe { IndirectKey::new(self.0.clone(), address, entries, access) }?))
    }

    fn queues(self: Arc<Self>, shape: &Shape) -> io::Result<Box<dyn Queues>> {
        Ok(Box::new(RealQueues::new(self.0.clone(), shape)?))
    }

    fn check_direct(&self) -> io::Result<()> {
        Mlx5::of(&self.0.context).map(drop)
    }

    fn direct_queues(self: Arc<Self>, shape: &Shape) -> io::Result<Box<dyn Queues>> {
        Ok(Box::new(DirectQueues::new(self.0.clone(), shape)?))
    }

    fn srd(self: Arc<Self>) -> io::Result<Box<dyn SrdDevice>> {
        Ok(Box::new(RealSrd::new(self.0.clone())?))
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The descriptor is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.0.context.raw()).async_fd) }
    }

    fn next_event(&self) -> Option<Event> {
        // A child shares the descriptor, and would take the parent's events.
        while !self.0.context.is_inherited() {
            let mut raw = MaybeUninit::<ffi::ibv_async_event>::zeroed();
            // SAFETY: The context is open and `raw` is writable. What an event names cannot be
            // destroyed until the event is acknowledged.
            let event = unsafe {
                check(ffi::ibv_get_async_event(self.0.context.raw(), raw.as_mut_ptr())).ok()?;
                let event = decode(raw.as_ptr());
                ffi::ibv_ack_async_event(raw.as_mut_ptr());
                event
            };
            if event.is_some() {
                return event;
            }
        }
        None
    }
}

/// # Safety
///
/// `raw` was filled by `ibv_get_async_event`, and is not yet acknowledged.
unsafe fn decode(raw: *const ffi::ibv_async_event) -> Option<Event> {
    use ffi::ibv_event_type::*;
    // SAFETY: The type is read as a number, since a newer kernel may send one that the enum lacks.
    // It says which member of the union is valid.
    unsafe {
        let kind = (&raw const (*raw).event_type).cast::<u32>().read();
        let is = |kinds: &[u32]| kinds.contains(&kind);
        let element = &raw const (*raw).element;
        let port = || (*element).port_num as u8;
        Some(if is(&[IBV_EVENT_PORT_ACTIVE as _]) {
            Event::PortUp(port())
        } else if is(&[IBV_EVENT_PORT_ERR as _]) {
            Event::PortDown(port())
        } else if is(&[
            IBV_EVENT_LID_CHANGE as _,
            IBV_EVENT_GID_CHANGE as _,
            IBV_EVENT_PKEY_CHANGE as _,
        ]) {
            Event::AddressChanged(port())
        } else if is(&[IBV_EVENT_DEVICE_FATAL as _]) {
            Event::DeviceFatal
        } else if is(&[IBV_EVENT_CQ_ERR as _]) {
            Event::CompletionsFatal((*(*element).cq).cq_context as usize)
        } else if is(&[
            IBV_EVENT_QP_FATAL as _,
            IBV_EVENT_QP_REQ_ERR as _,
            IBV_EVENT_QP_ACCESS_ERR as _,
        ]) {
            Event::PairFatal((*(*element).qp).qp_context as usize)
        } else {
            return None;
        })
    }
}

struct RealKey {
    region: NonNull<ffi::ibv_mr>,
    domain: Arc<Domain>,
}

// SAFETY: A region's fields never change, and any thread may deregister it.
unsafe impl Send for RealKey {}
// SAFETY: As above.
unsafe impl Sync for RealKey {}

impl MemoryKey for RealKey {
    fn local(&self) -> u32 {
        // SAFETY: The region lives until the drop.
        unsafe { self.region.as_ref().lkey }
    }

    fn remote(&self) -> u32 {
        // SAFETY: The region lives until the drop.
        unsafe { self.region.as_ref().rkey }
    }
}

impl Drop for RealKey {
    fn drop(&mut self) {
        // SAFETY: The region is ours.
        let deregister = || unsafe { ffi::ibv_dereg_mr(self.region.as_ptr()) };
        self.domain.context.destroy("a registration", deregister);
    }
}
