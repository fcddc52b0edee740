//! The overlap check agrees with an oracle that visits every byte.
#![no_main]

use kvferry::wire;
use kvferry_fuzz::{Byte, REGION_BYTES};
use libfuzzer_sys::arbitrary::Unstructured;

/// Two groups may share a byte only through equal block ids.
fn is_sound(layout: &wire::pb::Layout) -> bool {
    // For each byte: its block, and a bit for each group that has it.
    let mut owners = [[(0, 0u8); REGION_BYTES as usize]; 2];
    kvferry_fuzz::bytes(layout).all(|Byte { region, offset, group, block }| {
        let owner = owners.get_mut(region as usize).and_then(|r| r.get_mut(offset as usize));
        owner.is_some_and(|(first, groups)| {
            let is_free = *groups == 0 || (*first == block && *groups >> group & 1 == 0);
            (*first, *groups) = (block, *groups | 1 << group);
            is_free
        })
    })
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(message) = kvferry_fuzz::layout(&mut Unstructured::new(data)) else { return };
    let Ok(layout) = wire::layout(message.clone()) else { return };
    match layout.check_fits(&[REGION_BYTES; 2]) {
        Ok(()) => assert!(is_sound(&message), "accepted {message:?}"),
        // It may refuse strides that do not nest, and unusual sharing between groups.
        Err(why) if why.0.contains("nested") || message.groups.len() > 1 => {}
        Err(why) => assert!(!is_sound(&message), "{why}: {message:?}"),
    }
});
