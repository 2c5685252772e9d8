//! Imports run one way: no files of `src/` depend on each other in a circle.
//!
//! A file depends on the file that defines an item it names, however that is re-exported. Files
//! that share a type's `impl` blocks also depend on those whose methods they call.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

/// A module or an item, such as `["pump", "trees"]`.
type ItemPath = Vec<String>;

/// Words, `::` and single marks, without comments, literals and the unit tests.
fn tokens(text: &str) -> Vec<&str> {
    let mut rest = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let through = |from: usize, end: &str| from + rest[from..].find(end).unwrap() + end.len();
        let (length, is_code) = match rest.as_bytes() {
            [b'/', b'/', ..] => (through(0, "\n"), false),
            [b'b', b'r', b'#' | b'"', ..] => (1, false),
            [b'r', b'"', ..] | [b'r', b'#', b'#' | b'"', ..] => {
                let quote = rest.find('"').unwrap();
                (through(quote + 1, &format!("\"{}", &rest[1..quote])), false)
            }
            [b'"', ..] => {
                let mut end = 1;
                while rest.as_bytes()[end] != b'"' {
                    end += 1 + usize::from(rest.as_bytes()[end] == b'\\');
                }
                (end + 1, false)
            }
            [b'\'', b'\\', ..] => (through(3, "'"), false),
            [b'\'', _, b'\'', ..] => (3, false),
            [b':', b':', ..] => (2, true),
            _ if is_word(first) => (rest.find(|it| !is_word(it)).unwrap_or(rest.len()), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        tokens.extend(is_code.then(|| &rest[..length]));
        rest = &rest[length..];
    }
    tokens
}

#[derive(Default)]
struct File {
    /// What each `use` brings in, by its name here.
    imports: BTreeMap<String, ItemPath>,
    /// Every path in its code and its private imports.
    paths: BTreeSet<ItemPath>,
    /// The methods of its inherent `impl` blocks, by type.
    methods: BTreeMap<String, BTreeSet<String>>,
    /// The words that follow a `.` or `::`, and are called or passed on.
    calls: BTreeSet<String>,
}

impl File {
    fn parse(text: &str) -> Self {
        let (mut file, tokens) = (Self::default(), tokens(text));
        let (mut at, mut depth, mut implemented) = (0, 0, None);
        while let Some(&token) = tokens.get(at) {
            let (before, after) = (tokens[at.saturating_sub(1)], &tokens[at + 1..]);
            let until = |end| &after[..after.iter().position(|&it| it == end).unwrap()];
            match token {
                "{" => depth += 1,
                "}" => depth -= 1,
                "mod" => at += 1,
                "use" if after[0] != "<" => {
                    file.import(until(";"), matches!(before, "pub" | ")"));
                    at += until(";").len();
                }
                "impl" if depth == 0 && matches!(before, "}" | ";" | "]" | "impl") => {
                    implemented = inherent_type(until("{"));
                }
                "fn" if depth == 1 => {
                    if let Some(name) = implemented.map(String::from) {
                        file.methods.entry(name).or_default().insert(after[0].into());
                    }
                }
                // The methods of a field are those of another type.
                _ if tokens[..at]
                    .last_chunk()
                    .is_some_and(|it| matches!(it, ["self", ".", _, "."])) => {}
                _ if before == "::" || before == "." && matches!(after, ["(" | "::", ..]) => {
                    file.calls.insert(token.into());
                }
                _ if before == "." && tokens[at - 2] != "." => {}
                _ => {
                    let more = after.chunks_exact(2).take_while(|pair| pair[0] == "::");
                    let path = [token].into_iter().chain(more.map(|pair| pair[1]));
                    file.paths.insert(path.map(String::from).collect());
                }
            }
            implemented.take_if(|_| token == "}" && depth == 0);
            at += 1;
        }
        file
    }

    /// `tree` is what stands between `use` and `;`.
    fn import(&mut self, tree: &[&str], is_reexport: bool) {
        let (mut path, mut prefixes, mut alias) = (ItemPath::new(), vec![0], None);
        let mut tree = tree.iter().copied().chain([","]);
        while let Some(token) = tree.next() {
            match token {
                "::" => {}
                "{" => prefixes.push(path.len()),
                "as" => alias = tree.next(),
                "," | "}" => {
                    if path.len() > *prefixes.last().unwrap() {
                        path.pop_if(|last| last == "self");
                        let name = alias.take().unwrap_or(path.last().unwrap());
                        assert!(!is_reexport || name != "*", "re-export {path:?} by name");
                        self.imports.insert(name.into(), path.clone());
                        self.paths.extend((!is_reexport).then(|| path.clone()));
                    }
                    prefixes.pop_if(|_| token == "}");
                    path.truncate(*prefixes.last().unwrap());
                }
                _ => path.push(token.into()),
            }
        }
    }
}

/// `header` is what stands between `impl` and `{`. `Job<A>` and `Job<B>` are two types, and their
/// methods go by `A` and `B`.
fn inherent_type<'a>(header: &[&'a str]) -> Option<&'a str> {
    if let [_, "<", argument, ">"] = header {
        return Some(argument);
    }
    let mut depth = 0;
    let outside_generics = header.iter().copied().filter(|&token| {
        depth += i32::from(token == "<") - i32::from(token == ">");
        depth <= 0 && token != ">"
    });
    outside_generics.into_iter().next().filter(|_| !header.contains(&"for"))
}

struct Crate(BTreeMap<ItemPath, File>);

impl Crate {
    fn read(&mut self, dir: &Path, module: &[String]) {
        for entry in fs::read_dir(dir).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap();
            let mut module = module.to_vec();
            module.extend((!matches!(name, "mod" | "lib")).then(|| name.into()));
            if path.is_dir() {
                self.read(&path, &module);
            } else if path.extension().is_some_and(|it| it == "rs") {
                self.0.insert(module, File::parse(&fs::read_to_string(&path).unwrap()));
            }
        }
    }

    /// The module that `path` leads to from `from`, and whether it names an item in there.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<(ItemPath, bool)> {
        let mut module = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(name)].concat();
            // A module and a function can share a name.
            let is_child = self.0.contains_key(&child);
            let import =
                self.0[&module].imports.get(name).filter(|it| it[..] != *path || index > 0);
            match (name.as_str(), import.filter(|_| !is_child || index + 1 == path.len())) {
                ("crate", _) => module.clear(),
                ("super", _) => _ = module.pop(),
                ("self", _) => {}
                (_, Some(import)) => match self.resolve(&module, import)? {
                    (imported, false) => module = imported,
                    item => return Some(item),
                },
                _ if is_child => module = child,
                _ => return Some((module, true)).filter(|_| index > 0),
            }
        }
        Some((module, false))
    }

    /// The modules that `module` depends on, each with one name that it uses.
    fn dependencies(&self, module: &ItemPath) -> BTreeMap<ItemPath, String> {
        let file = &self.0[module];
        let mut found = BTreeMap::new();
        for path in &file.paths {
            if let Some((home, true)) = self.resolve(module, path) {
                found.insert(home, path.join("::"));
            }
        }
        let home = |module: &ItemPath, name: &String| {
            self.resolve(module, std::slice::from_ref(name)).map_or(module.clone(), |it| it.0)
        };
        for (other, File { methods, .. }) in &self.0 {
            for (name, methods) in methods {
                let defined_in = home(other, name);
                let shares_type = defined_in == *module
                    || file.methods.contains_key(name) && home(module, name) == defined_in;
                if let Some(method) =
                    methods.intersection(&file.calls).next().filter(|_| shares_type)
                {
                    found.entry(other.clone()).or_insert(format!("{name}::{method}"));
                }
            }
        }
        found.retain(|other, _| other != module);
        found
    }

    /// A shortest circle through each module that is in one, unless it is in an earlier one.
    fn circles(&self) -> Vec<String> {
        let graph: BTreeMap<_, _> = self.0.keys().map(|it| (it, self.dependencies(it))).collect();
        let (mut circles, mut named) = (Vec::new(), BTreeSet::new());
        for &start in graph.keys() {
            let mut routes = VecDeque::from_iter((!named.contains(start)).then(|| vec![start]));
            let mut seen = BTreeSet::new();
            while let Some(route) = routes.pop_front() {
                let last = *route.last().unwrap();
                if last == start && route.len() > 1 {
                    let steps = route.windows(2).map(|pair| {
                        format!("{} uses {}", pair[0].join("/"), graph[pair[0]][pair[1]])
                    });
                    circles.push(Vec::from_iter(steps).join(", "));
                    named.extend(route);
                    break;
                }
                let next = graph[last].keys().filter(|&next| seen.insert(next));
                routes.extend(next.map(|next| [&route[..], &[next]].concat()));
            }
        }
        circles
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut walpump = Crate(BTreeMap::new());
    walpump.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    let circles = walpump.circles();
    assert!(circles.is_empty(), "these files are in a circle:\n{}", circles.join("\n"));
}

#[test]
fn circles_are_found_through_reexports_and_methods_but_not_through_comments() {
    let circles = |a: &str, b: &str| {
        let root = "mod a; mod b; pub use a::A; pub use b::{B as Renamed, f};";
        let files = [(vec![], root), (vec!["a".into()], a), (vec!["b".into()], b)];
        Crate(files.map(|(module, text)| (module, File::parse(text))).into()).circles()
    };
    let b = "use super::A; pub struct B(A); impl A { fn step(&self) {} }";
    assert_eq!(circles("use crate::{Renamed};", b), ["a uses crate::Renamed, b uses super::A"]);
    assert_eq!(circles("fn g() { super::f() }", b), ["a uses super::f, b uses super::A"]);
    assert_eq!(circles("fn g(a: A) { a.step() }", b), ["a uses A::step, b uses super::A"]);
    let job = |of| format!("use crate::Job; impl Job<{of}> {{ fn push(&self) {{ self.push() }} }}");
    assert_eq!(circles(&job("X"), &job("Y")), [""; 0]);
    assert_eq!(circles("// super::f\nconst F: &str = \"\\\" super::f\";", b), [""; 0]);
}
