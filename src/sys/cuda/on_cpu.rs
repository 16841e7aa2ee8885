//! Runs a kernel of one block on threads of the CPU, so that its logic is tested with no GPU.

use std::ffi::{CString, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

/// What such a kernel uses of CUDA. Its threads are few, and divide nothing evenly.
const CUDA: &str = r#"
#include <pthread.h>
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __threadfence_system __sync_synchronize
struct Dimension { unsigned x; };
constexpr Dimension blockDim{5};
static thread_local Dimension threadIdx;
static pthread_barrier_t barrier;
static int any;
static void __syncthreads() { pthread_barrier_wait(&barrier); }
static int __syncthreads_or(int flag) {
    __sync_fetch_and_or(&any, flag);
    __syncthreads();
    return any;
}
static unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned word = 0;
    for (int at = 0; at < 4; at++) word |= (bytes >> 8 * (picks >> 4 * at & 7) & 255) << 8 * at;
    return word;
}
template <typename T> static void launch(void (*kernel)(T), const void *parameter) {
    struct Thread { pthread_t id; unsigned x; void (*kernel)(T); T parameter; } threads[blockDim.x];
    any = 0;
    pthread_barrier_init(&barrier, nullptr, blockDim.x);
    for (unsigned x = 0; x < blockDim.x; x++) {
        threads[x] = {{}, x, kernel, *(const T *)parameter};
        pthread_create(&threads[x].id, nullptr, [](void *own) -> void * {
            threadIdx.x = ((Thread *)own)->x;
            ((Thread *)own)->kernel(((Thread *)own)->parameter);
            return nullptr;
        }, &threads[x]);
    }
    for (Thread &thread : threads) pthread_join(thread.id, nullptr);
    pthread_barrier_destroy(&barrier);
}
"#;

/// Takes the address of the kernel's parameter, and returns once it has finished. One runs at a time.
pub(crate) type Launch = unsafe extern "C" fn(*const c_void);

/// Compiles a kernel with the system's C++ compiler, and loads it for good.
pub(crate) fn compile(source: &str, name: &str) -> Launch {
    let path = std::env::temp_dir().join(format!("spinlane-{name}-{}.so", std::process::id()));
    let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
        .args(["-std=c++17", "-shared", "-fPIC", "-pthread", "-x", "c++", "-", "-o"])
        .arg(&path)
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C++ compiler");
    let entry = format!(r#"extern "C" void run(const void *it) {{ launch({name}, it); }}"#);
    writeln!(compiler.stdin.take().unwrap(), "{CUDA}{source}{entry}").unwrap();
    assert!(compiler.wait().unwrap().success(), "{name} does not compile for the CPU");
    let file = CString::new(path.as_os_str().as_bytes()).unwrap();
    // SAFETY: The library has no initialiser, is never closed, and its `run` has this type.
    let run = unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "{path:?} cannot be loaded");
        std::mem::transmute::<*mut c_void, Option<Launch>>(libc::dlsym(library, c"run".as_ptr()))
    };
    std::fs::remove_file(path).unwrap();
    run.unwrap()
}
