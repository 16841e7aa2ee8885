//! libefa, loaded at run time, and the parts of libibverbs that only SRD needs. Any thread may call it.

use std::error::Error as _;
use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::sync::LazyLock;

use libloading::Library;

use super::ffi;
use crate::sys::verbs::work::Segment;

// Values of the headers, which the test below has the C compiler confirm.
const CAN_READ: u32 = 1;
pub(super) const CAN_LIMIT_RNR_RETRIES: u32 = 2;
pub(super) const DRIVER_QP: c_uint = 0xff;
pub(super) const HAS_PD_AND_OPERATIONS: u32 = 1 | 64;
pub(super) const WITH_SEND: u64 = 4;
pub(super) const WITH_READ: u64 = 16;
pub(super) const QKEY_MASK: c_uint = 64;

/// `efadv_device_attr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct DeviceAttributes {
    unused: u64,
    pub send_depth: u32,
    pub receive_depth: u32,
    unused_too: [u16; 4],
    pub caps: u32,
    max_rdma_bytes: u32,
}

impl DeviceAttributes {
    /// 0 if it has no RDMA READ.
    pub fn max_read_bytes(&self) -> u32 {
        if self.caps & CAN_READ != 0 { self.max_rdma_bytes } else { 0 }
    }
}

/// The extended form of `ibv_qp_init_attr`.
#[repr(C)]
pub(super) struct QpAttributes {
    pub cookie: usize,
    pub send_cq: *mut ffi::ibv_cq,
    pub receive_cq: *mut ffi::ibv_cq,
    unused: usize,
    pub cap: ffi::ibv_qp_cap,
    pub kind: c_uint,
    unused_too: c_int,
    pub fields: u32,
    pub pd: *mut ffi::ibv_pd,
    unused_further: [u64; 7],
    pub operations: u64,
}

/// `efadv_qp_init_attr`, whose zeros ask for SRD.
pub(super) type SrdAttributes = [u64; 2];

/// The extended form of `ibv_qp`, as far as we use it. libefa fills in each function that the pair
/// was made for.
#[repr(C)]
pub(super) struct Qp {
    base: ffi::ibv_qp,
    unused: u64,
    pub id: u64,
    pub flags: c_uint,
    atomics_and_windows: [usize; 4],
    pub read: Option<unsafe extern "C" fn(*mut Qp, u32, u64)>,
    writes: [usize; 2],
    pub send: unsafe extern "C" fn(*mut Qp),
    other_sends: [usize; 3],
    pub set_destination: unsafe extern "C" fn(*mut Qp, *mut c_void, u32, u32),
    other_setters: [usize; 3],
    pub set_sge: unsafe extern "C" fn(*mut Qp, u32, u64, u32),
    pub set_sges: unsafe extern "C" fn(*mut Qp, usize, *const Segment),
    pub start: unsafe extern "C" fn(*mut Qp),
    pub complete: unsafe extern "C" fn(*mut Qp) -> c_int,
}

pub(super) struct Efa {
    query: unsafe extern "C" fn(*mut ffi::ibv_context, *mut DeviceAttributes, u32) -> c_int,
    pub create_qp: unsafe extern "C" fn(
        *mut ffi::ibv_context,
        *mut QpAttributes,
        *mut SrdAttributes,
        u32,
    ) -> *mut ffi::ibv_qp,
    pub extend_qp: unsafe extern "C" fn(*mut ffi::ibv_qp) -> *mut Qp,
    pub create_ah: unsafe extern "C" fn(*mut ffi::ibv_pd, *mut ffi::ibv_ah_attr) -> *mut c_void,
    pub destroy_ah: unsafe extern "C" fn(*mut c_void) -> c_int,
    _library: Library,
}

static LOADED: LazyLock<Result<Efa, String>> = LazyLock::new(|| {
    // SAFETY: Its initialisers ask nothing of us, the types are those of the headers, and it is
    // never unloaded. It is the copy that libibverbs has loaded as a provider, and a name is also
    // looked up in the libibverbs that it needs.
    let load = || unsafe {
        let library = Library::new("libefa.so.1")?;
        Ok(Efa {
            query: *library.get("efadv_query_device")?,
            create_qp: *library.get("efadv_create_qp_ex")?,
            extend_qp: *library.get("ibv_qp_to_qp_ex")?,
            create_ah: *library.get("ibv_create_ah")?,
            destroy_ah: *library.get("ibv_destroy_ah")?,
            _library: library,
        })
    };
    load().map_err(|error: libloading::Error| error.source().unwrap_or(&error).to_string())
});

impl Efa {
    /// The library, and what it says of a device.
    ///
    /// # Safety
    ///
    /// The context is open.
    pub unsafe fn of(
        context: *mut ffi::ibv_context,
    ) -> io::Result<(&'static Self, DeviceAttributes)> {
        let efa = LOADED
            .as_ref()
            .map_err(|why| io::Error::other(format!("libefa.so.1 cannot be loaded ({why})")))?;
        let mut attributes = DeviceAttributes::default();
        // SAFETY: The caller's promise, and the struct is as long as it is said to be.
        match unsafe { (efa.query)(context, &mut attributes, size_of::<DeviceAttributes>() as u32) }
        {
            0 => Ok((efa, attributes)),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    /// Expressions of C, each with the value that it has here.
    macro_rules! offsets {
        ($ours:ty, $theirs:literal, $($field:ident = $their_field:ident),+) => {
            vec![$((
                concat!("offsetof(struct ", $theirs, ", ", stringify!($their_field), ")"),
                offset_of!($ours, $field) as u64,
            )),+]
        };
    }

    #[test]
    fn every_offset_and_constant_is_that_of_the_headers() {
        let facts = [
            offsets! {
                DeviceAttributes, "efadv_device_attr", send_depth = max_sq_wr,
                receive_depth = max_rq_wr, caps = device_caps, max_rdma_bytes = max_rdma_size
            },
            offsets! {
                QpAttributes, "ibv_qp_init_attr_ex", cookie = qp_context, send_cq = send_cq,
                receive_cq = recv_cq, cap = cap, kind = qp_type, fields = comp_mask, pd = pd,
                operations = send_ops_flags
            },
            offsets! {
                Qp, "ibv_qp_ex", id = wr_id, flags = wr_flags, read = wr_rdma_read, send = wr_send,
                set_destination = wr_set_ud_addr, set_sge = wr_set_sge, set_sges = wr_set_sge_list,
                start = wr_start, complete = wr_complete
            },
            vec![
                ("EFADV_DEVICE_ATTR_CAPS_RDMA_READ", CAN_READ.into()),
                ("EFADV_DEVICE_ATTR_CAPS_RNR_RETRY", CAN_LIMIT_RNR_RETRIES.into()),
                ("EFADV_QP_DRIVER_TYPE_SRD", 0),
                ("IBV_QPT_DRIVER", DRIVER_QP.into()),
                (
                    "IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS",
                    HAS_PD_AND_OPERATIONS.into(),
                ),
                ("IBV_QP_EX_WITH_SEND", WITH_SEND),
                ("IBV_QP_EX_WITH_RDMA_READ", WITH_READ),
                ("IBV_QP_QKEY", QKEY_MASK.into()),
            ],
        ];
        let mut file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        writeln!(file, "#include <infiniband/efadv.h>").unwrap();
        for (expression, value) in facts.concat() {
            writeln!(file, "_Static_assert(({expression}) == {value}, \"{expression}\");").unwrap();
        }
        let mut command = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
        command.args(std::env::var("RDMA_CORE").map(|prefix| format!("-I{prefix}/include")));
        let output = command.arg("-fsyntax-only").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
