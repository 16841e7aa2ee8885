//! The checked-in bindings of `verbs-dlopen` agree with this machine's `<infiniband/verbs.h>`.

use std::io::Write;
use std::process::Command;

macro_rules! functions {
    ($($_:tt)*) => {};
}

/// Lists expressions of C, each with the value that it has by the bindings.
macro_rules! items {
    ($($kind:ident $name:ident: $($member:ident)*;)*) => {
        pub fn facts() -> Vec<(String, i64)> {
            let mut facts = Vec::new();
            $(facts_of!(facts, $kind $name $($member)*);)*
            facts
        }
    };
}

macro_rules! facts_of {
    ($facts:ident, enum $name:ident $($constant:ident)*) => {
        $facts.push((format!("sizeof(enum {})", stringify!($name)), size_of::<$name::Type>() as i64));
        $($facts.push((stringify!($constant).to_owned(), $name::$constant.into()));)*
    };
    ($facts:ident, flags $name:ident $($constant:ident)*) => {
        $($facts.push((stringify!($constant).to_owned(), $name::$constant.0.into()));)*
    };
    ($facts:ident, $kind:ident $name:ident $($field:ident)*) => {
        let name = stringify!($kind $name);
        $facts.push((format!("sizeof({name})"), size_of::<$name>() as i64));
        $facts.push((format!("_Alignof({name})"), align_of::<$name>() as i64));
        $(
            let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
            // SAFETY: The closure is never called.
            let size = crate::size_of_field(|at: *const $name| unsafe { &raw const (*at).$field });
            $facts.push((format!("offsetof({name}, {field})"), offset as i64));
            $facts.push((format!("sizeof((({name} *)0)->{field})"), size as i64));
        )*
    };
}

fn size_of_field<T, F>(_: fn(*const T) -> *const F) -> usize {
    size_of::<F>()
}

#[allow(dead_code, nonstandard_style, reason = "C's names, and whole structs")]
#[path = "../src/sys/verbs/ibv/loaded/generated.rs"]
mod generated;

/// What the C compiler has against these facts.
fn objections(facts: &[(String, i64)]) -> Option<String> {
    let mut source = "#include <infiniband/mlx5dv.h>\n".to_owned();
    // rdma-sys's name for a union that has none in C.
    source += "#define imm_data_invalidated_rkey_union imm_data\n";
    for (expression, value) in facts {
        // Releases add fields to this one, which the function that we call leaves alone.
        let relation = if expression == "sizeof(struct ibv_port_attr)" { ">=" } else { "==" };
        let claim = format!("{expression} {relation} {value}");
        source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    }
    let mut command = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    if let Ok(prefix) = std::env::var("RDMA_CORE") {
        command.arg(format!("-I{prefix}/include"));
    }
    let mut file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    file.write_all(source.as_bytes()).unwrap();
    let output = command.arg("-fsyntax-only").arg(file.path()).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn every_size_offset_and_constant_is_that_of_the_header() {
    let mut facts = generated::facts();
    // The list has no nested fields, and every read and write has these.
    let remote_address = std::mem::offset_of!(generated::ibv_send_wr, wr.rdma.remote_addr);
    let remote_key = std::mem::offset_of!(generated::ibv_send_wr, wr.rdma.rkey);
    facts.push(("offsetof(struct ibv_send_wr, wr.rdma.remote_addr)".into(), remote_address as i64));
    facts.push(("offsetof(struct ibv_send_wr, wr.rdma.rkey)".into(), remote_key as i64));
    if let Some(objections) = objections(&facts) {
        panic!("{objections}");
    }
}

/// These are declared in src/sys/verbs/ibv/{mlx5dv,thread_domain}.rs, which assert their sizes.
#[test]
fn what_direct_posting_reads_lies_where_the_headers_have_it() {
    let before_context = |field| {
        format!("offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {field})")
    };
    let facts = [
        (before_context("alloc_parent_domain"), 208),
        (before_context("dealloc_td"), 200),
        (before_context("alloc_td"), 192),
        ("sizeof(struct ibv_parent_domain_init_attr)".into(), 48),
        ("offsetof(struct mlx5dv_qp, bf.size)".into(), 48),
        ("offsetof(struct mlx5dv_qp, comp_mask)".into(), 56),
        ("offsetof(struct mlx5dv_cq, cqn)".into(), 32),
        ("sizeof(struct mlx5dv_cq)".into(), 48),
    ];
    assert_eq!(objections(&facts), None);
}

#[test]
fn a_field_that_has_moved_is_noticed() {
    let mut facts = generated::facts();
    let moved = "offsetof(struct ibv_context_ops, post_send)";
    facts.iter_mut().find(|(expression, _)| expression == moved).unwrap().1 += 8;
    assert!(objections(&facts).is_some_and(|text| text.contains(moved)));
}
