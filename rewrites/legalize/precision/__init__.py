"""Makes the network of a static program approximate, in float16 or int8, and leaves its decisions in float32."""
