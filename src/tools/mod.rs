//! `kvferry demo` and `kvferry bench`, which use sidecars as an engine does: through the client.

/// `eprintln!`, without the panic when the reader has gone.
macro_rules! note {
    ($($text:tt)*) => {
        drop(std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($text)*))))
    };
}

/// What is said before sidecars run with `--transport nixl`, whose own logs are not shown.
fn nixl_exposure(interface: impl std::fmt::Display) -> String {
    format!(
        "While nixl runs, whoever reaches {interface} or this machine's RDMA fabric can read and \
         write its sidecars' memory."
    )
}

pub mod bench;
pub mod demo;
pub mod rig;
