//! The logging options of `run` and `drain`.

use tracing::Level;

use crate::telemetry::log::{self, Format};

#[derive(clap::Args, Clone, Copy)]
pub struct LogArgs {
    /// How the log on stderr is written. With json, every line is one JSON object
    #[arg(long, value_name = "text|json", default_value = "text")]
    #[arg(ignore_case = true, hide_possible_values = true)]
    log_format: LogFormat,
    /// Log events of this level and above: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = parse_level)]
    log_level: Level,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn parse_level(text: &str) -> Result<Level, &'static str> {
    text.parse().map_err(|_| "expected error, warn, info, debug or trace")
}

impl LogArgs {
    pub fn is_json(self) -> bool {
        self.log_format == LogFormat::Json
    }
}

/// A command without these options prints plain lines.
pub fn init(options: Option<LogArgs>) {
    match options {
        Some(options) if options.is_json() => log::init(Format::Json, options.log_level),
        Some(options) => log::init(Format::Text, options.log_level),
        None => log::init(Format::Plain, Level::INFO),
    }
}
