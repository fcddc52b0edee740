//! Compiles the protos with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_build::{Config, Service, ServiceGenerator};

/// Gives the `Peer` service, which crosses the network, a codec that checks every message.
struct Services {
    peer: Box<dyn ServiceGenerator>,
    others: Box<dyn ServiceGenerator>,
}

impl ServiceGenerator for Services {
    fn generate(&mut self, service: Service, code: &mut String) {
        let generator = if service.name == "Peer" { &mut self.peer } else { &mut self.others };
        generator.generate(service, code);
    }

    fn finalize(&mut self, code: &mut String) {
        self.peer.finalize(code);
        self.others.finalize(code);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let mut files = Vec::new();
    for entry in fs::read_dir("proto/kvferry/v1")? {
        files.push(entry?.path());
    }
    files.sort();
    let descriptors = protox::compile(files, ["proto"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    let services = Services {
        peer: tonic_prost_build::configure()
            .codec_path("crate::wire::codec::CheckedCodec")
            .service_generator(),
        others: tonic_prost_build::configure().service_generator(),
    };
    Config::new()
        .bytes(["."])
        .btree_map(["."])
        .type_attribute(".kvferry.v1.SidecarStatus", "#[derive(serde::Serialize)]")
        .service_generator(Box::new(services))
        .compile_fds(descriptors)?;
    Ok(())
}
