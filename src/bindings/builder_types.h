// What the files that bind the builder share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "builder/builder.h"

namespace tegula::builder {

/// The innermost Python line that is not in the front end itself.
SourceLocation user_line();
/// Binds the statements: functions whose first argument is the Builder.
void bind_statements(nanobind::module_& module);

}  // namespace tegula::builder
