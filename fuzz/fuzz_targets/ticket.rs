//! Any bytes are a ticket within the limits, or `bad_ticket` with a short message.
#![no_main]

use kvferry::{
    handoff::{Reason, Ticket, limits},
    layout::Tokens,
};

libfuzzer_sys::fuzz_target!(|json: &[u8]| match Ticket::parse(json) {
    Ok(ticket) => {
        let ranks: u32 = ticket.sidecars.iter().map(|(_, ranks)| ranks).sum();
        assert!((1..=limits::RANKS).contains(&(ranks as usize)));
        assert!((Tokens(1)..=Tokens::MAX).contains(&ticket.num_tokens));
        for (address, _) in &ticket.sidecars {
            assert!(address.as_str().bytes().all(|byte| byte.is_ascii_graphic()));
        }
    }
    Err(failure) => {
        assert_eq!(failure.reason, Reason::BadTicket);
        assert!(failure.message.len() < 2048 && !failure.message.contains('\n'));
    }
});
