//! The text of a restore command. It may hold secrets, so it cannot be printed.

/// What PostgreSQL gives as `%r` while nothing in the archive may be cleaned up.
const NO_RESTARTPOINT: &str = "000000000000000000000000";

#[derive(Clone)]
pub struct RestoreCommand(String);

impl RestoreCommand {
    /// As in PostgreSQL, an empty command is none.
    pub fn new(text: &str) -> Option<Self> {
        (!text.trim().is_empty()).then(|| Self(text.into()))
    }

    /// Nothing is quoted, and any other `%` stays as it is, as in PostgreSQL 15.
    pub(super) fn expand(&self, name: &str, path: &str) -> String {
        let expand = |part: &str| {
            part.replace("%f", name).replace("%p", path).replace("%r", NO_RESTARTPOINT)
        };
        Vec::from_iter(self.0.split("%%").map(expand)).join("%")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_replaced_once_from_left_to_right() {
        let command = RestoreCommand::new("%f %p '%f.gz' %%f %%%f %%%% %r %Y é%").unwrap();
        let expected = format!("F P 'F.gz' %f %F %% {NO_RESTARTPOINT} %Y é%");
        assert_eq!(command.expand("F", "P"), expected);
        assert!(RestoreCommand::new(" ").is_none());
    }
}
