//! The addresses of this host's network interfaces. Any thread may ask.

use std::ffi::CStr;
use std::net::IpAddr;

/// Each address of an interface that is up and has a carrier, with the interface's name.
pub(crate) fn addresses() -> Vec<(String, IpAddr)> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: The call fills `first` or fails. The list and all that it points to stay valid until
    // it is freed, and each address is of the type that its family names.
    unsafe {
        if libc::getifaddrs(&raw mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let address = match entry.ifa_addr.as_ref().map(|address| address.sa_family.into()) {
                _ if entry.ifa_flags & libc::IFF_RUNNING as u32 == 0 => continue,
                Some(libc::AF_INET) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    IpAddr::from(address.sin_addr.s_addr.to_ne_bytes())
                }
                Some(libc::AF_INET6) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    IpAddr::from(address.sin6_addr.s6_addr)
                }
                _ => continue,
            };
            found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), address));
        }
        libc::freeifaddrs(first);
    }
    found
}
