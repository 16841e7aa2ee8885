//! libmlx5, loaded at run time, which tells where the rings of a QP and a CQ are, and passes commands
//! on to the firmware. Any cold thread may call it.

use std::error::Error as _;
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::{io, mem};

use libloading::Library;

use super::context::{Context, check};
use super::ffi;
use crate::sys::verbs::mlx5::{CqLayout, NOT_MLX5};

/// A ring of `mlx5dv_qp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Ring {
    pub start: *mut u8,
    pub count: u32,
    pub stride: u32,
}

/// `mlx5dv_qp`, up to where libmlx5 writes only what `extensions` asks for.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct QpLayout {
    /// Two words: the receive queue's, and the send queue's.
    pub records: *mut u32,
    pub send: Ring,
    pub receive: Ring,
    pub register: *mut u8,
    pub half_register_bytes: u32,
    pub extensions: u64,
}

const _: () = assert!(size_of::<QpLayout>() == 64 && size_of::<CqLayout>() == 48);

/// `mlx5dv_obj`: for each kind, the object and where to describe it.
type Objects = [[*mut c_void; 2]; 7];

/// `mlx5dv_devx_obj_create`, which takes a command and room for its reply, and `_destroy`.
#[derive(Clone, Copy)]
pub(super) struct Devx {
    pub create: unsafe extern "C" fn(
        *mut ffi::ibv_context,
        *const c_void,
        usize,
        *mut c_void,
        usize,
    ) -> *mut c_void,
    pub destroy: unsafe extern "C" fn(*mut c_void) -> c_int,
}

struct Functions {
    is_supported: unsafe extern "C" fn(*mut ffi::ibv_device) -> bool,
    init_obj: unsafe extern "C" fn(*mut Objects, u64) -> c_int,
    devx: Devx,
    _library: Library,
}

static LOADED: LazyLock<Result<Functions, String>> = LazyLock::new(|| {
    // SAFETY: Its initialisers ask nothing of us, the types are those of its header, and it is never
    // unloaded. If libibverbs has loaded it as a provider, this is the same copy.
    let load = || unsafe {
        let library = Library::new("libmlx5.so.1")?;
        let is_supported = *library.get("mlx5dv_is_supported")?;
        let init_obj = *library.get("mlx5dv_init_obj")?;
        let create = *library.get("mlx5dv_devx_obj_create")?;
        let devx = Devx { create, destroy: *library.get("mlx5dv_devx_obj_destroy")? };
        Ok(Functions { is_supported, init_obj, devx, _library: library })
    };
    load().map_err(|error: libloading::Error| error.source().unwrap_or(&error).to_string())
});

/// Proof that a context is libmlx5's.
#[derive(Clone, Copy)]
pub(super) struct Mlx5(&'static Functions);

impl Mlx5 {
    pub fn of(context: &Context) -> io::Result<Self> {
        let functions = LOADED
            .as_ref()
            .map_err(|why| io::Error::other(format!("libmlx5.so.1 cannot be loaded ({why})")))?;
        // SAFETY: An open context keeps its device.
        match unsafe { (functions.is_supported)((*context.raw()).device) } {
            true => Ok(Self(functions)),
            false => Err(io::Error::other(NOT_MLX5)),
        }
    }

    /// # Safety
    ///
    /// The QP is alive, and of that context.
    pub unsafe fn qp(self, qp: *mut ffi::ibv_qp) -> io::Result<QpLayout> {
        // SAFETY: The caller's promise.
        unsafe { self.describe(0, qp.cast()) }
    }

    /// From now on libmlx5 leaves the CQEs of a QP that is reset or destroyed in the CQ.
    ///
    /// # Safety
    ///
    /// The CQ is alive, and of that context.
    pub unsafe fn cq(self, cq: *mut ffi::ibv_cq) -> io::Result<CqLayout> {
        // SAFETY: The caller's promise.
        unsafe { self.describe(1, cq.cast()) }
    }

    /// The number by which the firmware knows a PD.
    ///
    /// # Safety
    ///
    /// The PD is alive, and of that context.
    pub unsafe fn domain_number(self, domain: *mut ffi::ibv_pd) -> io::Result<u32> {
        /// `mlx5dv_pd`.
        #[repr(C)]
        struct Layout {
            number: u32,
            extensions: u64,
        }
        // SAFETY: The caller's promise.
        unsafe { self.describe(6, domain.cast()) }.map(|layout: Layout| layout.number)
    }

    pub fn devx(self) -> Devx {
        self.0.devx
    }

    /// # Safety
    ///
    /// The object is of this kind, and `T` is its layout.
    unsafe fn describe<T>(self, kind: usize, object: *mut c_void) -> io::Result<T> {
        // SAFETY: The layouts are pointers and integers, and zero asks for no extension.
        unsafe {
            let (mut layout, mut objects): (T, Objects) = mem::zeroed();
            objects[kind] = [object, (&raw mut layout).cast()];
            check((self.0.init_obj)(&mut objects, 1 << kind)).map(|()| layout)
        }
    }
}
