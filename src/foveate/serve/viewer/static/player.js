// Plays audio or video. A format that the browser cannot decode is converted by the server.

import { fetchOrThrow, h, setChildren } from "./dom.js";

const objectUrlRegistry = new FinalizationRegistry((url) => URL.revokeObjectURL(url));

/** `getPlaybackUrl` returns the URL of the converted file. `poster` is for a video only. */
export function renderPlayer(file, src, getPlaybackUrl, poster) {
  // A video loads only when it is played, so that it is not converted on every visit.
  const player = h(file.kind, { controls: "", preload: poster ? "none" : "metadata", poster, src });
  const status = h("small", { role: "status" });

  async function playConverted() {
    player.onerror = player.onloadedmetadata = null;
    player.pause();
    setChildren(status, "Converting, because this browser cannot play the format…");
    try {
      // The server does not store the result, so it is fetched once instead of at each seek.
      const response = await fetchOrThrow(await getPlaybackUrl());
      player.src = URL.createObjectURL(await response.blob());
      objectUrlRegistry.register(player, player.src);
      player.autoplay = Boolean(poster) && player.isConnected;
      const maxSeconds = Number(response.headers.get("x-max-seconds") ?? Infinity);
      setChildren(status, "Converted preview", file.seconds > maxSeconds && ` of the first ${maxSeconds} s`);
    } catch (error) {
      setChildren(status, `The file cannot be played. ${error.message}`);
    }
  }

  player.onerror = playConverted;
  // If only the video codec is unsupported, the browser plays the audio and reports no error.
  player.onloadedmetadata = () => player.videoWidth === 0 && playConverted();
  return [player, status];
}
