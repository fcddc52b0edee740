//! Text that fits a terminal, however long the ids in it are.

const COLUMNS: usize = 80;
/// Of an id. Routers and engines make theirs differ at the end.
const ID_CHARS: usize = 24;

#[derive(Default)]
pub struct Page(pub String);

impl Page {
    /// Adds a row, which goes on further in if it is too long.
    pub fn row(&mut self, indent: usize, text: impl AsRef<str>) {
        let mut line = " ".repeat(indent);
        for (index, word) in text.as_ref().split(' ').enumerate() {
            if index > 0 && line.chars().count() + word.chars().count() >= COLUMNS {
                self.0 += &line;
                self.0.push('\n');
                line = " ".repeat(indent + 4);
            } else if index > 0 {
                line.push(' ');
            }
            line += word;
        }
        self.0 += &line;
        self.0.push('\n');
    }
}

/// The end of a user's text, quoted and escaped.
pub fn short(id: &str) -> String {
    let skipped = id.chars().count().saturating_sub(ID_CHARS);
    let end: String = id.chars().skip(skipped).collect();
    format!("{}{end:?}", if skipped > 0 { "..." } else { "" })
}
