//! The source's imports go one way, as docs/architecture.md says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Item, ItemMod, UseTree};

/// A path from the crate's root, such as `["plan", "pods"]`.
type Module = Vec<String>;

#[derive(Default)]
struct Source {
    /// The names that each module defines.
    items: BTreeMap<Module, BTreeSet<String>>,
    /// Each path that a module's file mentions, from the crate's root.
    mentions: BTreeSet<(Module, Module)>,
}

struct FileVisitor<'a> {
    source: &'a mut Source,
    file: Module,
    /// The file's module, or one that is written inside it.
    scope: Module,
}

impl FileVisitor<'_> {
    fn mention(&mut self, path: &[String]) {
        let mut resolved = self.scope.clone();
        for segment in path {
            match segment.as_str() {
                "crate" => resolved.clear(),
                "super" => _ = resolved.pop(),
                "self" => {}
                _ => resolved.push(segment.clone()),
            }
        }
        self.source.mentions.insert((self.file.clone(), resolved));
    }

    fn mention_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.mention_tree(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.mention(&with(&name.ident)),
            UseTree::Rename(rename) => self.mention(&with(&rename.ident)),
            UseTree::Glob(_) => self.mention(prefix),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.mention_tree(prefix, tree)),
        }
    }

    /// A macro's arguments are not parsed, so their paths are picked out of the text.
    fn mention_in(&mut self, text: &str) {
        let text = text.replace(" :: ", "::");
        for word in text.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter)) {
            if word.starts_with("crate::") || word.starts_with("super::") {
                self.mention(&word.split("::").map(str::to_owned).collect::<Vec<_>>());
            }
        }
    }
}

impl<'ast> Visit<'ast> for FileVisitor<'_> {
    fn visit_item(&mut self, item: &'ast Item) {
        let name = match item {
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            _ => None,
        };
        self.source.items.entry(self.file.clone()).or_default().extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, module: &'ast ItemMod) {
        self.scope.push(module.ident.to_string());
        visit::visit_item_mod(self, module);
        self.scope.pop();
    }

    fn visit_use_tree(&mut self, tree: &'ast UseTree) {
        self.mention_tree(&[], tree);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.mention(&path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Vec<_>>());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        self.mention_in(&call.tokens.to_string());
    }
}

impl Source {
    fn of_crate() -> Self {
        let mut source = Self::default();
        source.add_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
        source
    }

    fn add_folder(&mut self, folder: &Path, parent: &[String]) {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let module = [parent, &[path.file_stem().unwrap().to_str().unwrap().to_owned()]].concat();
            match path.is_dir() {
                true => self.add_folder(&path, &module),
                false => self.add_file(module, &std::fs::read_to_string(path).unwrap()),
            }
        }
    }

    fn add_file(&mut self, file: Module, text: &str) {
        self.items.entry(file.clone()).or_default();
        FileVisitor { source: self, scope: file.clone(), file }.visit_file(&syn::parse_file(text).unwrap());
    }

    /// The module that defines what the path names, which a parent may only re-export.
    fn definer(&self, path: &[String]) -> Option<&Module> {
        let length = (1..=path.len()).rev().find(|length| self.items.contains_key(&path[..*length]))?;
        let within = self.items.iter().filter(|(module, _)| module.starts_with(&path[..length]));
        let defining = within.clone().find(|(_, names)| path.get(length).is_some_and(|name| names.contains(name)));
        defining.or(within.clone().next()).map(|(module, _)| module)
    }

    /// Which file or folder imports which other one in the same folder.
    fn imports(&self) -> BTreeSet<(Module, Module)> {
        let import = |(from, path): &(Module, Module)| {
            let to = self.definer(path)?;
            let parting = from.iter().zip(to).position(|(one, other)| one != other)?;
            Some((from[..=parting].to_vec(), to[..=parting].to_vec()))
        };
        self.mentions.iter().filter_map(import).collect()
    }

    /// The imports that lie on a cycle, or between two.
    fn cycles(&self) -> Vec<String> {
        let mut imports = self.imports();
        loop {
            let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = imports.iter().cloned().unzip();
            if imports.extract_if(.., |(from, to)| !imported.contains(from) || !importers.contains(to)).count() == 0 {
                return imports.iter().map(|(from, to)| format!("{} -> {}", from.join("/"), to.join("/"))).collect();
            }
        }
    }
}

#[test]
fn no_import_is_part_of_a_cycle() {
    assert_eq!(Source::of_crate().cycles(), [""; 0]);
}

#[test]
fn the_adapters_and_the_planner_import_only_the_model() {
    let imports = Source::of_crate().imports();
    for part in ["k8s", "aws", "consul", "plan"] {
        let imported: Vec<String> =
            imports.iter().filter(|(from, _)| *from == [part]).map(|(_, to)| to.join("/")).collect();
        assert_eq!(imported, ["model"], "{part}");
    }
}

#[test]
fn a_cycle_is_found_through_a_re_export_and_through_a_macro() {
    let mut source = Source::default();
    for (file, text) in [
        ("plan", "pub use one::*;"),
        ("plan/one", "pub struct One; fn f() { println!(\"{}\", crate::plan::two::TWO); }"),
        ("plan/two", "use super::{One, three}; pub const TWO: u8 = 2;"),
        ("plan/three", ""),
    ] {
        source.add_file(file.split('/').map(str::to_owned).collect(), text);
    }
    assert_eq!(source.cycles(), ["plan/one -> plan/two", "plan/two -> plan/one"]);
}
