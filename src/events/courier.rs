//! Takes the cache's news to the relays' thread, for which the cache never waits.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::mpsc;

use super::{feed::Feed, limits, news::News};

#[derive(Default)]
struct Backlog {
    blocks: AtomicUsize,
    has_overflowed: AtomicBool,
}

pub(super) struct Courier {
    /// Bounded by the backlog's count.
    sender: mpsc::UnboundedSender<News>,
    backlog: Arc<Backlog>,
}

impl Courier {
    /// The future gives the news to `feeds`, which are all that there are at the time.
    pub fn new(feeds: impl Fn() -> Vec<Arc<Feed>>) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::unbounded_channel::<News>();
        let backlog = Arc::<Backlog>::default();
        let courier = Self { sender, backlog: backlog.clone() };
        let deliver = async move {
            while let Some(news) = receiver.recv().await {
                let feeds = feeds();
                feeds.iter().for_each(|feed| feed.hear(&news));
                // Whatever was lost came after all that has been read, and may have removed any of it.
                let is_last = backlog.blocks.fetch_sub(news.blocks(), Relaxed) == news.blocks();
                if is_last && backlog.has_overflowed.swap(false, Relaxed) {
                    feeds.iter().for_each(|feed| feed.forget_kept());
                }
            }
        };
        (courier, deliver)
    }

    pub fn send(&self, news: News) {
        let Backlog { blocks, has_overflowed } = &*self.backlog;
        let is_full = blocks.load(Relaxed) > limits::NEWS_BLOCKS || has_overflowed.load(Relaxed);
        if is_full && news.blocks() > 0 {
            if !has_overflowed.swap(true, Relaxed) {
                self.sender.send(News::Dropped(Vec::new())).ok();
            }
        } else {
            blocks.fetch_add(news.blocks(), Relaxed);
            self.sender.send(news).ok();
        }
    }
}
