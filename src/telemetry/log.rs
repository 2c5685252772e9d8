//! All that goes to stderr: `tracing` events as text or JSON, progress bars, and prompts.
//!
//! A write that fails is dropped, so a closed stderr stops nothing.

use std::fmt::{Debug, Write as _};
use std::io::{self, Write as _};
use std::sync::LazyLock;
use std::time::SystemTime;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata};
use tracing_subscriber::Registry;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// For a command that a person waits for: no timestamp and no level.
    Plain,
    Text,
    Json,
}

/// Sends the events of `level` and above to stderr, for the rest of the process.
pub fn init(format: Format, level: Level) {
    if format == Format::Json {
        BARS.set_draw_target(ProgressDrawTarget::hidden());
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
    let subscriber = Registry::default().with(Log { format, level, write: to_stderr });
    tracing::subscriber::set_global_default(subscriber).expect("the log is set up once");
}

/// A bar that makes room for log lines. It is drawn only on a terminal, and never among JSON.
pub fn progress_bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    BARS.add(ProgressBar::no_length().with_style(style))
}

/// Writes `text` as it is, above any progress bar.
pub fn to_stderr(text: &str) {
    let write = || _ = io::stderr().write_all(text.as_bytes());
    // A panic may have come from code that holds the bars' lock.
    if std::thread::panicking() { write() } else { BARS.suspend(write) }
}

struct Log<W> {
    format: Format,
    level: Level,
    write: W,
}

impl<W: Fn(&str) + 'static> Layer<Registry> for Log<W> {
    /// Spans of every level are kept, since a warning must still say which sink it is about.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, Registry>) -> bool {
        metadata.is_span() || *metadata.level() <= self.level
    }

    fn on_new_span(&self, span: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let mut fields = Fields::default();
        span.record(&mut fields);
        context.span(id).expect("the span is new").extensions_mut().insert(fields);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        let span = context.span(id).expect("the span is open");
        values.record(span.extensions_mut().get_mut::<Fields>().expect("every span has fields"));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, Registry>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            for (key, value) in &extensions.get::<Fields>().expect("every span has fields").0 {
                // `info_span!("sink", name = "audit")` shows as `sink=audit`.
                let key = if key == "name" { span.name() } else { key };
                fields.0.insert(key.into(), value.clone());
            }
        }
        event.record(&mut fields);
        let level = *event.metadata().level();
        let timestamp = humantime::format_rfc3339_millis(SystemTime::now());
        (self.write)(&match self.format {
            Format::Plain => fields.into_text(level),
            Format::Text => format!("{timestamp} {level:<5} {}", fields.into_text(level)),
            Format::Json => fields.into_json(level, timestamp.to_string()),
        });
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    /// The fields go before the message, which may end in a command to copy.
    fn into_text(mut self, level: Level) -> String {
        let message = self.0.remove("message").unwrap_or_default();
        let is_word =
            |text: &str| text.chars().all(|it| it.is_alphanumeric() || "._-/:".contains(it));
        let mut line = String::new();
        for (key, value) in &self.0 {
            _ = match value.as_str() {
                Some(word) if is_word(word) => write!(line, "{key}={word} "),
                _ => write!(line, "{key}={value} "),
            };
        }
        let severity = match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        format!("{line}walpump: {severity}{}\n", message.as_str().unwrap_or_default())
    }

    fn into_json(mut self, level: Level, timestamp: String) -> String {
        self.0.insert("timestamp".into(), timestamp.into());
        self.0.insert("level".into(), level.as_str().into());
        format!("{}\n", Value::Object(self.0))
    }

    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// What a log at level `warn` makes of an event that it drops and one that it keeps.
    fn logged(format: Format) -> String {
        let (sender, lines) = std::sync::mpsc::channel();
        let write = move |line: &str| sender.send(line.to_owned()).unwrap();
        let log = Registry::default().with(Log { format, level: Level::WARN, write });
        tracing::subscriber::with_default(log, || {
            let _sink = tracing::info_span!("sink", name = "audit").entered();
            tracing::info!("streaming");
            tracing::warn!(table = %"public.a b", rows = 3, "no key:\n    ALTER TABLE");
        });
        lines.try_iter().collect()
    }

    #[test]
    fn a_text_line_has_a_time_a_level_and_its_spans_before_the_plain_line() {
        let plain =
            "rows=3 sink=audit table=\"public.a b\" walpump: warning: no key:\n    ALTER TABLE\n";
        assert_eq!(logged(Format::Plain), plain);
        let text = logged(Format::Text);
        let (timestamp, rest) = text.split_once(' ').unwrap();
        humantime::parse_rfc3339(timestamp).unwrap();
        assert_eq!(rest, format!("WARN  {plain}"));
    }

    #[test]
    fn a_json_event_is_one_line_with_the_fields_of_its_spans() {
        let line = logged(Format::Json);
        assert_eq!(line.lines().count(), 1);
        let mut event: Map<_, _> = serde_json::from_str(&line).unwrap();
        humantime::parse_rfc3339(event.remove("timestamp").unwrap().as_str().unwrap()).unwrap();
        let expected = json!({
            "level": "WARN", "message": "no key:\n    ALTER TABLE",
            "sink": "audit", "table": "public.a b", "rows": 3,
        });
        assert_eq!(Value::Object(event), expected);
    }
}
