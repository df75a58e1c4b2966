//! Loads a plan's image into a process: maps it near its module, binds it, and runs its hooks.
//!
//! This is not `dlopen`, which can deadlock, cannot see private symbols and cannot place code. The
//! target's own libraries are called only where nothing else will do, and then on a vetted thread.

mod exports;
mod imports;
mod layout;
mod libraries;
mod runtime;
mod scope;
mod unpack;
mod unwinder;

pub use libraries::find_library;
pub use unpack::remove_unpacked;
pub use unwinder::{register_late, unwinder_in};

use crate::address::FileAddress;
use crate::plan::{Image, Value, fingerprint};
use anyhow::{Context, Result, ensure};
use hotfix_injector::{Address, Mapping, Module, Process, Protection, Region, Script, Tracer, fail_point};
use imports::Imports;
use layout::Layout;
use runtime::Runtime;
use scope::{Lifetime, Scope};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use unwinder::Unwinders;

/// An image that has been checked against one process, without touching it.
pub struct Prepared<'a> {
    module: &'a Module,
    image: &'a Image,
    scope: Scope,
    imports: Imports<'a>,
    layout: Layout<'a>,
    /// Changes when the module, or a library that it needs, has been loaded again at another address.
    pub bindings: u64,
}

impl<'a> Prepared<'a> {
    /// Refuses, in the name of `patch`, an image that needs what the process cannot give.
    /// `exports` are the names that earlier patches export, latest first.
    pub fn new(
        (process, mappings): (&Process, &[Mapping]),
        module: &'a Module,
        image: &'a Image,
        patch: &str,
        exports: &[(String, Address)],
    ) -> Result<Self> {
        let scope = Scope::new(process, &process.modules_in(mappings)?, module);
        let imports = Imports::check(&scope, image, patch, exports)?;
        Unwinders::find(&scope, module, image).map_err(|violation| violation.refuse(patch))?;
        let lasting = scope.members.iter().filter(|member| member.lifetime == Lifetime::Home);
        let tls_id = scope.tls_id(module).filter(|_| image.fixups.iter().any(|it| it.value == Value::ModuleTlsId));
        let places = lasting.map(|member| member.module().bias.0).chain(tls_id).flat_map(u64::to_le_bytes);
        let bindings = fingerprint(&Vec::from_iter(places));
        Ok(Self { module, image, scope, imports, layout: Layout::new(image)?, bindings })
    }

    /// The addresses of the exports that the image uses. Their patches must outlast it.
    pub fn used_exports(&self) -> Vec<Address> {
        self.imports.used_exports()
    }

    /// The name of the image's folder of unpacked libraries, if it has any: see [`remove_unpacked`].
    pub fn unpacked_folder(&self) -> Option<String> {
        (!self.image.unpacked.is_empty()).then(|| unpack::folder(&self.scope.process, &self.image.unpacked))
    }

    /// Maps empty memory for the image, and returns the bias: image address X is at `bias + X`.
    pub fn map(&self, tracer: &Tracer, label: &str) -> Result<Address> {
        let bias = self.layout.map(tracer, &self.module.range, label)?;
        fail_point("image-mapped");
        Ok(bias)
    }

    /// Fills in a mapped image. `variables` has the address of each of [`Image::variables`].
    ///
    /// Once this has begun, leave the mapping alone: the target's unwinder may point into it.
    pub fn link(&self, tracer: &Tracer, bias: Address, variables: &[Address]) -> Result<()> {
        let loaded = self.bind(tracer, bias, variables).inspect_err(|_| _ = self.layout.unmap(tracer, bias))?;
        fail_point("image-written");
        let scope = loaded.as_ref().unwrap_or(&self.scope);
        let extended = unwinder::load_if_wanted(tracer, scope, self.module, self.image);
        let runtime = Runtime::new(tracer, extended.as_ref().unwrap_or(scope));
        if let Ok(unwinders) = Unwinders::find(runtime.scope, self.module, self.image) {
            let tables = unwinder::tables(self.image).map(|table| table.at(bias));
            unwinders.register(&runtime, &Vec::from_iter(tables), self.layout.scratch(bias))?;
        }
        fail_point("image-registered");
        self.run_constructors(&runtime.for_patch_code(runtime::PATIENCE), bias, &self.image.bundled_constructors)
    }

    /// Writes the image. Returns the new scope, if libraries had to be loaded for it.
    fn bind(&self, tracer: &Tracer, bias: Address, variables: &[Address]) -> Result<Option<Scope>> {
        let process = tracer.process();
        let loaded = self.imports.load_libraries(tracer, &self.scope)?;
        let scope = loaded.as_ref().unwrap_or(&self.scope);
        let imports = self.imports.resolve(tracer, scope)?;
        fail_point("imports-resolved");
        self.layout.write(process, bias, |value| match value {
            Value::Image(place) => Ok((bias + place.0).0),
            Value::Module(place) => Ok((self.module.bias + place.0).0),
            Value::ModuleWord(place) => process.read_u64(self.module.bias + place.0),
            Value::ModuleTlsId => scope.tls_id(self.module).context("cannot find the module's thread-local storage"),
            Value::Import(index) => imports.get(index as usize).copied().context("the patch names a missing import"),
            Value::Variable(index) => {
                variables.get(index as usize).map(|address| address.0).context("the patch names a missing variable")
            }
        })?;
        Ok(loaded)
    }

    /// Runs the constructors of the image's new variables.
    pub fn construct(&self, tracer: &Tracer, bias: Address, timeout: Duration) -> Result<()> {
        let runtime = Runtime::new(tracer, &self.scope).for_patch_code(timeout);
        self.run_constructors(&runtime, bias, &self.image.constructors)
    }

    fn run_constructors(&self, runtime: &Runtime, bias: Address, constructors: &[FileAddress]) -> Result<()> {
        for constructor in constructors {
            let called = runtime.call(Script::new(), bias + constructor.0, &[]);
            called.map_err(|error| runtime::blame(&self.describe(*constructor), error))?;
            fail_point("constructed");
        }
        Ok(())
    }

    fn describe(&self, constructor: FileAddress) -> String {
        let function = self.image.functions.iter().find(|function| function.span.contains(constructor));
        function.map_or("a constructor".into(), |function| format!("the constructor `{}`", function.name))
    }

    /// Runs `hotfix_on_attach`, if there is one. Call this for every attach, even of a kept image.
    pub fn on_attach(&self, tracer: &Tracer, bias: Address, arg: Option<&OsStr>, timeout: Duration) -> Result<()> {
        unpack::write(tracer.process(), &self.image.unpacked)?;
        let Some(hook) = self.image.on_attach else { return Ok(()) };
        let text = arg.unwrap_or_default().as_bytes();
        let len = text.len() as u64 + 1;
        let copy = tracer.map("arg", &[Region { start: None, len, protection: Protection::READ_WRITE }])?[0];
        let runtime = Runtime::new(tracer, &self.scope).for_patch_code(timeout);
        let written = tracer.process().write(copy, text);
        let result = written.and_then(|()| runtime.call(Script::new(), bias + hook.0, &[copy.into()]));
        fail_point("hook-ran");
        tracer.unmap(&[copy..copy + len])?;
        let result = result.map_err(|error| runtime::blame("hotfix_on_attach", error))? as i32;
        ensure!(result == 0, "hotfix_on_attach returned {result}, which cancels the attach");
        Ok(())
    }
}

/// Runs the `hotfix_on_detach` that lies at `hook`.
pub fn on_detach(tracer: &Tracer, hook: Address, timeout: Duration) -> Result<()> {
    let scope = Scope::read_program(tracer.process())?;
    let called = Runtime::new(tracer, &scope).for_patch_code(timeout).call(Script::new(), hook, &[]);
    called.map(drop).map_err(|error| runtime::blame("hotfix_on_detach", error))
}
