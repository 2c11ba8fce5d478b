// NVRTC and hiprtc, whose functions differ only in their prefix.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/shared_library.h"

namespace tegula::streams {

struct RtcRequest {
  std::string prefix;  ///< "nvrtc" or "hiprtc".
  std::string file_name;
  std::vector<std::string> options;
  std::vector<std::string> getters;  ///< The functions that give the results, without the prefix: "GetCode".
};

/// What each getter gives, or nothing if the text was refused. `headers` are texts that the source may include, by
/// name.
std::vector<std::string> run_rtc(const SharedLibrary& library, const RtcRequest& request, const std::string& source,
                                 const std::map<std::string, std::string>& headers, std::string& log);

}  // namespace tegula::streams
